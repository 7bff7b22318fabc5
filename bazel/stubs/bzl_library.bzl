"""Only documentation tools read these targets."""

def bzl_library(**_attributes):
    pass
