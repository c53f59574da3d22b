class Error(Exception):
    """The base of most of Colab's errors."""


class RuntimeManagementError(Error):
    pass
