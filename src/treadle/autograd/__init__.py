"""Differentiation beyond `Tensor.backward`: chosen gradients, users' own rules, and checks."""

from treadle.autograd import functional
from treadle.autograd.anomaly_mode import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from treadle.autograd.checking import GradcheckError, gradcheck, gradgradcheck
from treadle.autograd.function import Function
from treadle.autograd.gradients import Variable, backward, grad
from treadle.core.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "Function",
    "GradcheckError",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_anomaly_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]
