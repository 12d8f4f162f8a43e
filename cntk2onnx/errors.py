"""The errors that a user's file or request can cause. The command line prints them without a traceback."""


class Error(ValueError):
    """Base class of every error that names a fault in the user's model or request."""


class FormatError(Error):
    """The file is not a CNTK model, or it is damaged."""


class GraphError(Error):
    """The graph is inconsistent, or the request does not fit it."""


class UnsupportedError(Error):
    """The graph is valid, but holds something that cannot be exported."""
