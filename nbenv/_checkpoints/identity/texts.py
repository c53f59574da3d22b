"""Leaves out of texts and numbers what differs from one run to the next with no edit: places, times and secrets."""

import datetime
import os
import re
import stat
import tempfile
import time
from contextlib import suppress
from functools import partial

from nbenv._base.redaction import is_secret_name, mask_secrets, without_exported_secrets
from nbenv._machine.report_records import Paths
from nbenv._machine.software.conflicts import process_start

_PLACE = "<place>"
_TEMPORARY = r"(?<=[/\\])tmp[a-z0-9_]{8}"
_RANDOM_ID = r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}"
_KEY = r"(?=[A-Za-z]{0,64}\d)[A-Za-z0-9]{16}|[A-Za-z]{32}"
_DATE_AND_TIME = r"(20\d\d[-_.]?\d\d[-_.]?\d\d)[ /\\]([0-2]\d[-_.]?[0-5]\d)"
_DATES = ("%Y%m%d", "%y%m%d", "%d%m%Y", "%m%d%Y", "%b%d", "%d%b")
_DAY = 86_400
_LONGEST_NAME = 4096


class Texts:
    """Knows where this process has its folders, and when it runs."""

    def __init__(self, paths: Paths) -> None:
        outside = [each for each in (paths.data, paths.model) if not each.is_relative_to(paths.project)]
        places = {*map(str, (paths.project, paths.scratch, paths.logs, *outside)), os.path.expanduser("~")}
        with suppress(OSError):
            places.add(os.getcwd())
        self._places = sorted((place for place in places if len(place) > 3), key=len, reverse=True)
        self._began = process_start()
        moments = [*range(int(time.time()), int(self._began), -_DAY)[:30], self._began]
        days = [each(moment) for moment in moments for each in (time.localtime, time.gmtime)]
        self._dates = {time.strftime(form, day) for day in days for form in _DATES}
        self._days = {time.strftime(form, day) for day in days for form in ("%m%d", "%d%m")}
        self._job = [os.environ[name] for name in ("SLURM_JOB_ID", "PBS_JOBID") if len(os.environ.get(name, "")) > 3]

    def without_places(self, text: str) -> str:
        if "/" not in text and "\\" not in text:
            return text
        for place in self._places:
            text = text.replace(place + os.sep, _PLACE + os.sep).replace(place + "\0", _PLACE + "\0")
        return re.sub(_TEMPORARY, _PLACE, text) if "tmp" in text else text

    def steady(self, text: str, name: str) -> str:
        """Returns a variable's text without what names this one run, such as the time in the name of a folder."""
        if len(text) > _LONGEST_NAME:
            return self.without_places(without_exported_secrets(text))
        if is_secret_name(name) and re.search(_KEY, text):
            return ""
        text = self.without_places(mask_secrets(text) + "\0")
        text = re.sub(_DATE_AND_TIME, r"\1_\2", text)  # which makes one word of them
        return re.sub(r"[^/\\\s\0]+", partial(self._steady_word, text), text)

    def _steady_word(self, text: str, word: re.Match[str]) -> str:
        bare = re.sub(r"[-_.:]", "", word[0])
        has_a_date = any(date in bare for date in self._dates) or bool(re.fullmatch(r"\d\d:\d\d:\d\d[.\d]*", word[0]))
        has_a_date |= any(re.search(rf"(?<!\d){day}[0-2]\d[0-5]\d([0-5]\d)?(?!\d)", bare) for day in self._days)
        has_a_clock = any(self.is_a_clock(int(digits)) for digits in re.findall(r"\d{10,19}", word[0]))
        has_an_id = re.search(_RANDOM_ID, word[0]) or any(job in word[0] for job in self._job)
        return "" if has_a_date or has_a_clock or has_an_id or _is_a_private_folder(text[: word.end()]) else word[0]

    def is_a_clock(self, value: object) -> bool:
        """Whether a value is a time that this process has read, or a deadline that it has worked out from one."""
        now = time.time()
        if isinstance(value, datetime.datetime):
            return bool(value.microsecond) and self._began - _DAY <= value.timestamp() <= now + 30 * _DAY
        if type(value) is int:
            return bool(value % 100_000) and any(self._began - 1 <= value / unit <= now for unit in (1, 1e3, 1e6, 1e9))
        if type(value) is not float or value == round(value, 3):
            return False
        ahead = [value - clock() for clock in (time.monotonic, time.perf_counter)]
        # A machine that has only just started has readings that look like any other number.
        return self._began <= value <= now + 30 * _DAY or any(
            self._began - now <= each <= 0 < value - 10 for each in ahead
        )


def _is_a_private_folder(path: str) -> bool:
    """Whether `tempfile` has made it, whatever prefix it was given."""
    with suppress(OSError, ValueError):
        return os.path.dirname(path) == tempfile.gettempdir() and stat.S_IMODE(os.stat(path).st_mode) in (0o700, 0o600)
    return False
