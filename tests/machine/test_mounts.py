from pathlib import PurePosixPath

import pytest

from nbenv._machine.hosts.platforms import RUNPOD
from nbenv._machine.mounts import read_mounts
from nbenv._project.survey import judge
from tests.rig import needs
from tests.rig.tree import TreeSystem, write_files


@pytest.mark.parametrize(
    ("source_and_type", "kept"),
    [
        (("mfs#eu-ro-1.runpod.net:9421", "fuse"), True),
        (("mfs\\043eu-ro-1.runpod.net:9421", "fuse"), True),
        (("mfsmaster:9421", "fuse.mfs"), True),
        (("/dev/md0", "xfs"), None),
        (("encfs", "fuse"), None),
    ],
)
def test_only_runpods_network_volume_outlives_the_pod(tmp_path, source_and_type, kept):
    needs.linux()
    table = "overlay / overlay rw 0 0\n{} /workspace {} rw 0 0\n".format(*source_and_type)
    write_files(tmp_path, {"/proc/self/mounts": table})
    system = TreeSystem(tmp_path, {})
    assert judge(PurePosixPath("/workspace/mnist"), RUNPOD, read_mounts(system), system)[0] is kept
