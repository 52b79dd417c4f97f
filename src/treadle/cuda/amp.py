"""`treadle.amp`, with the device given."""

from typing import Any

from treadle import amp

__all__ = ["GradScaler", "autocast"]


class autocast(amp.autocast):
    """The older spelling of `amp.autocast("cuda")`."""

    def __init__(
        self, enabled: bool = True, dtype: object = None, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    """The older spelling of `amp.GradScaler("cuda")`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)
