"""What the installed GPU add-ons were compiled for, from their files and the names of their wheels."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from nbenv._base.log import failing_alone
from nbenv._base.system import System
from nbenv._base.versions import release
from nbenv._machine.facts import AddOn
from nbenv._machine.software.distributions import Distribution, Installed
from nbenv._machine.software.requirements import TORCH_DOMAINS

# The add-ons that are looked at whatever their version says, and how a message may spell each.
NAMES = {
    "bitsandbytes": "bitsandbytes",
    "causal-conv1d": "causal.conv1d",
    "flash-attn": "flash.?att(n|ention)",
    "flash-attn-3": "flash.?att(n|ention)",
    "mamba-ssm": "mamba.ssm",
    "sageattention": "sageattention",
    "triton": "triton",
    "xformers": "xformers",
}
# As in `2.8.3+cu12torch2.8cxx11abiTRUE`, `2.1.2+pt24cu121` and `0.17.1+torch240cu121`.
_TORCH_IN_A_TAG = r"torch(\d)\.(\d+)|pt(\d)(\d+)|torch(\d)(\d+)\d"
_BITSANDBYTES_TAKES_THE_NEAREST = (0, 50)  # from this release on, of its libraries for one major version of CUDA


def add_ons(installed: Installed) -> Iterator[AddOn]:
    """Yields the known add-ons, and any other package whose version names the torch that it was compiled for."""
    for name, copies in installed.by_name.items():
        may_be_one = name in NAMES or re.search(rf"\+.*({_TORCH_IN_A_TAG})", copies[0].folder)
        package = installed.get(name) if may_be_one and name not in TORCH_DOMAINS else None
        if package and package.version:
            with failing_alone(f"Reading the build of {name}"):
                yield _READERS.get(name, _from_its_tag)(AddOn(name, package.version), package)


def _from_its_tag(add_on: AddOn, package: Distribution) -> AddOn:
    """Reads the build from the version, or else from the name of the wheel, if it was installed by its address."""
    source = unquote(json.loads("".join(package.lines("direct_url.json")) or "{}").get("url", "")).rpartition("/")[2]
    tag = add_on.version.partition("+")[2] or source.partition("+")[2].partition("-")[0]
    torch, cuda = re.search(_TORCH_IN_A_TAG, tag), re.search(r"cu(1\d)", tag)
    return add_on._replace(
        torch=tuple(int(number) for number in torch.groups() if number) if torch else None,
        cudas=((int(cuda[1]),),) if cuda else (),
    )


def _bitsandbytes(add_on: AddOn, package: Distribution) -> AddOn:
    """Lists the CUDAs that it has a library for. It takes the one for torch's, unless the user has named another."""
    if os.environ.get("BNB_CUDA_VERSION"):
        return add_on
    found = re.findall(r"libbitsandbytes_cuda(\d\d)(\d)", " ".join(package.files()))
    cudas = {(int(major), int(minor)) for major, minor in found}
    if release(add_on.version) >= _BITSANDBYTES_TAKES_THE_NEAREST:
        return add_on._replace(cudas=tuple(sorted({cuda[:1] for cuda in cudas})))
    return add_on._replace(cudas=tuple(sorted(cudas)))


def _xformers(add_on: AddOn, package: Distribution) -> AddOn:
    built = json.loads(System().read(f"{package.directory}/xformers/cpp_lib.json") or "{}").get("version", {})
    # The releases that ask for a range of torch use its stable interface.
    is_tied = not any(re.match(r"torch[ (]*>", line) for line in package.requirements())
    torch = release(built.get("torch"))[:2] if is_tied else ()
    return add_on._replace(torch=torch or None, cudas=((built["cuda"] // 100,),) if built.get("cuda") else ())


_READERS = {"bitsandbytes": _bitsandbytes, "xformers": _xformers}
