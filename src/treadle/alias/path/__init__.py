"""A folder for `sys.path`, in which a spawned process finds `torch`."""
