"""The HTML report of one or more run folders."""

from seedsched.errors import missing_extra

try:
    import jinja2  # noqa: F401
    import pandas  # noqa: F401
    import PIL  # noqa: F401
    import plotly  # noqa: F401
    import scipy  # noqa: F401
except ImportError as error:
    raise missing_extra(f"{error.name}, which reports need,", "report") from None

from seedsched.experiments.report.page import write_report
from seedsched.experiments.tables import compare_folders

__all__ = ["compare_folders", "write_report"]
