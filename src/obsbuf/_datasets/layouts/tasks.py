"""Finds the instruction that an episode follows, in its attributes or those of its file."""

from collections.abc import Mapping
from typing import Any

from obsbuf._datasets.collection import with_inputs
from obsbuf._datasets.lazy_episode import TASK
from obsbuf._datasets.text_files import json_object

TASK_ATTRIBUTES = (TASK, "ep_meta")


def episode_task(attributes: Mapping[str, Any]) -> str | None:
    return as_task(attributes.get(TASK) or json_object(attributes.get("ep_meta")).get("lang"))


def file_task(metadata: Mapping[str, Any]) -> str | None:
    """LIBERO's. A merged file has its first input's, which counts only if all inputs agree."""
    problems = (json_object(each.get("problem_info")) for each in with_inputs(metadata))
    tasks = {as_task(problem.get("language_instruction")) for problem in problems}
    return tasks.pop() if len(tasks) == 1 else None


def as_task(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
