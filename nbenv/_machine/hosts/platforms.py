"""The hosts that nbenv knows. A new host is a row of PLATFORMS."""

from collections.abc import Callable

from nbenv._base.system import System
from nbenv._machine.facts import Platform
from nbenv._machine.hosts.frontends import current_shell, is_colab_shell

Marker = Callable[[System], bool]


def _set(*variables: str) -> Marker:
    return lambda system: all(system.env(variable) for variable in variables)


def _equals(variable: str, *values: str) -> Marker:
    return lambda system: system.env(variable) in values


def _file(path: str) -> Marker:
    return lambda system: system.exists(path)


def _either(*markers: Marker) -> Marker:
    return lambda system: any(marker(system) for marker in markers)


def _cloud_machine(name: str, label: str, *kept: str) -> Platform:
    return Platform(name, label, kept=kept, lost_when="the machine is stopped or replaced")


COLAB = Platform(
    "colab",
    "Colab",
    default_root="/content",
    how_to_keep="Run `nbenv.setup()` in a cell, with no `root=` or NBENV_ROOT, to keep the project on Google Drive.",
    lost_when="the runtime ends",
    accelerator_menu="Runtime > Change runtime type",
    restart_menu="Runtime > Restart session",
    vault="colab",
    secrets_menu="Secrets (the key in the left sidebar)",
    is_colab=True,
    mounts_drive=True,
)
COLAB_ENTERPRISE = COLAB._replace(
    name="colab-enterprise",
    label="Colab Enterprise",
    how_to_keep=None,
    lost_when="the runtime is deleted",
    accelerator_menu="Runtimes > Create, from a template that has an accelerator",
    vault=None,
    secrets_menu=None,
    mounts_drive=False,
)
KAGGLE = Platform(
    "kaggle",
    "Kaggle",
    default_root="/kaggle/working",
    kept=("/kaggle/working",),
    kept_only="in a saved version",
    lost_when="the session ends",
    input_folder="/kaggle/input",
    accelerator_menu="Settings > Accelerator",
    restart_menu="Run > Restart & clear cell outputs",
    internet_menu="Settings > Internet",
    vault="kaggle",
    secrets_menu="Add-ons > Secrets",
    presets_tpu_for_one_process=True,
)
AZURE_ML = Platform(
    "azure-ml", "Azure ML", kept=("~/cloudfiles/code",), lost_when="the machine is deleted, if not before"
)
DATABRICKS = _cloud_machine("databricks", "Databricks", "/Volumes", "/Workspace")._replace(
    how_to_keep=(
        "Pass one of your volumes to setup(), as `root='/Volumes/<catalog>/<schema>/<volume>'`. "
        "A file there cannot be appended to, so write logs and zips in `env.paths.scratch`, and copy them over."
    )
)
RUNPOD = _cloud_machine("runpod", "RunPod", "/workspace")._replace(
    kept_only="until the pod is terminated",
    kept_is_volume=True,
    how_to_keep="Give the pod a volume at /workspace, if it has none, and pass `root='/workspace'` to setup().",
)
SLURM = Platform("slurm", "SLURM", how_to_get_gpu="Ask SLURM for one, with `--gres=gpu:1`.", runs_jobs=True)
LOCAL = Platform("local", "Local", is_own_machine=True)

# The first match wins. Kaggle and Colab Enterprise are built on Colab's image, Studio has the
# SageMaker instance's file too, Binder is a JupyterHub, and a hub may start its kernels through SLURM.
PLATFORMS: tuple[tuple[Marker, Platform], ...] = (
    (_set("KAGGLE_KERNEL_RUN_TYPE"), KAGGLE),
    (_equals("VERTEX_PRODUCT", "COLAB_ENTERPRISE"), COLAB_ENTERPRISE),
    (
        _equals("VERTEX_PRODUCT", "WORKBENCH_INSTANCE", "WORKBENCH_CUSTOM_CONTAINER"),
        _cloud_machine("vertex-workbench", "Vertex Workbench", "/home/jupyter"),
    ),
    (_either(_file("/var/colab/hostname"), lambda system: is_colab_shell(current_shell())), COLAB),
    (
        _equals("HOME", "/home/studio-lab-user"),
        _cloud_machine("sagemaker-studio-lab", "SageMaker Studio Lab", "/home/studio-lab-user"),
    ),
    (_set("SAGEMAKER_APP_TYPE"), _cloud_machine("sagemaker-studio", "SageMaker Studio", "/home/sagemaker-user")),
    (
        _file("/opt/ml/metadata/resource-metadata.json"),
        _cloud_machine("sagemaker", "SageMaker", "/home/ec2-user/SageMaker"),
    ),
    (_either(_set("DATABRICKS_RUNTIME_VERSION"), _file("/databricks/DBR_VERSION")), DATABRICKS),
    (_file("/mnt/azmnt/.nbvm"), AZURE_ML),
    (_set("PAPERSPACE_NOTEBOOK_REPO_ID"), _cloud_machine("paperspace", "Paperspace", "/notebooks", "/storage")),
    (
        _set("LIGHTNING_CLOUD_PROJECT_ID", "LIGHTNING_CLUSTER_ID"),
        _cloud_machine("lightning", "Lightning", "/teamspace/studios/this_studio"),
    ),
    (_set("DEEPNOTE_PROJECT_ID"), _cloud_machine("deepnote", "Deepnote", "/work", "/datasets/_deepnote_work")),
    (_set("RUNPOD_POD_ID"), RUNPOD),
    (_set("BINDER_REPO_URL"), Platform("binder", "Binder", lost_when="the session ends")),
    (
        _equals("CODESPACES", "true"),
        Platform("codespaces", "Codespaces", kept=("/workspaces",), lost_when="the container is rebuilt"),
    ),
    (_set("SLURM_JOB_ID"), SLURM),
    (_set("JUPYTERHUB_USER"), Platform("jupyterhub", "JupyterHub")),
    (lambda system: system.platform == "emscripten", Platform("jupyterlite", "JupyterLite")),
    (lambda system: True, LOCAL),
)


def detect_platform(system: System) -> Platform:
    return next(platform for marker, platform in PLATFORMS if marker(system))


def platform_label(name: str) -> str:
    return next((platform.label for _, platform in PLATFORMS if platform.name == name), name)
