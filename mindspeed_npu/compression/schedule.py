"""When symbol statistics are taken anew."""


def is_refresh_step(step: int) -> bool:
    """MindSpeed's schedule, for steps counted from 1 since this run began: the first three, then every hundredth."""
    return step <= 3 or step % 100 == 0
