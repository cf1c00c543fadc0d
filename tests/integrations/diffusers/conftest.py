from tests.support.paths import graphs_and_no_silent_fallback  # noqa: F401
