"""The releases of Ray whose private names `with_curriculum` has been tested against."""

from seedsched.errors import MissingDependencyError


def check_version() -> None:
    import ray

    if not ray.__version__.startswith(("2.60.", "2.61.")):
        raise MissingDependencyError(
            f"with_curriculum needs Ray 2.60 or 2.61, and this is {ray.__version__}. On any Ray, "
            "pass seedsched.rllib.curriculum_callback(curriculum) to config.callbacks()"
        )
