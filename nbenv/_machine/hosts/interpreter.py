"""The operating system and the Python environment."""

import locale
import os
import sys
import threading

from nbenv._base.system import System
from nbenv._machine.facts import Frontend, LocaleState, Platform
from nbenv._machine.report_records import Host

_ASCII_ENCODINGS, _ASCII_LOCALES = ("ANSI_X3.4-1968", "US-ASCII"), ("C", "POSIX")


def in_container(system: System) -> bool:
    return bool(
        system.env("KUBERNETES_SERVICE_HOST")
        or system.env("container")
        or any(map(system.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d")))
    )


def in_wsl(system: System) -> bool:
    return "microsoft" in (system.read("/proc/sys/kernel/osrelease") or "").lower()


def describe_host(platform: Platform, frontend: Frontend, system: System | None) -> Host:
    """Describes the system and the interpreter. Without a `system`, only what the interpreter knows of itself."""
    is_conda = system is not None and os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
    return Host(
        platform=platform.name,
        frontend=frontend.name,
        os=_os_name(system) if system else None,
        architecture=(system.machine() or None) if system else None,
        python=sys.version.split()[0],
        executable=sys.executable,
        conda=_conda_name() if is_conda else None,
        venv=sys.prefix if sys.prefix != sys.base_prefix else None,
        wsl=in_wsl(system) if system else None,
        container=in_container(system) if system else None,
    )


def locale_state(system: System) -> LocaleState | None:
    """Tells whether the locale has been changed to ASCII, and how.

    None on any thread but the one that runs cells, since each thread can have a locale of its own.
    """
    if threading.current_thread() is not threading.main_thread():
        return None
    # Replacing this function is the usual workaround.
    is_worked_around = getattr(locale.getpreferredencoding, "__module__", None) != "locale"
    if is_worked_around or sys.flags.utf8_mode or sys.getfilesystemencoding() != "utf-8" or os.name != "posix":
        return "ok"
    if locale.nl_langinfo(locale.CODESET) in _ASCII_ENCODINGS:
        return "process" if locale.setlocale(locale.LC_CTYPE) in _ASCII_LOCALES else "thread"
    return "variable" if system.env("LC_ALL") in _ASCII_LOCALES else "ok"


def _conda_name() -> str:
    # CONDA_DEFAULT_ENV names the environment that Jupyter was started in, which may not be the kernel's.
    return "base" if os.path.isdir(os.path.join(sys.prefix, "condabin")) else os.path.basename(sys.prefix)


def _os_name(system: System) -> str:
    if system.platform == "linux":
        return system.read_fields("/etc/os-release", "=").get("PRETTY_NAME", "").strip("\"'") or "Linux"
    if system.platform == "darwin":
        plist = system.read("/System/Library/CoreServices/SystemVersion.plist") or ""
        version = plist.partition("<key>ProductVersion</key>")[2].partition("<string>")[2].partition("<")[0]
        return f"macOS {version}".strip()
    if system.platform == "win32":
        # platform.release() starts a subprocess or a WMI query. Windows 11 still calls itself 10.0.
        read_version = getattr(sys, "getwindowsversion", None)
        return f"Windows {11 if read_version().build >= 22000 else 10}" if read_version else "Windows"
    return system.platform
