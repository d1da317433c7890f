"""The config of `rota doctor`."""

from rota.config.flags import Flags, Section
from rota.config.groups.hardware import DeviceFlags
from rota.config.values import Device, Dtype, PathText


class DoctorConfig(Flags):
    """Every flag of `rota doctor`."""

    ckpt_dir: PathText | None = Section.MODELS.flag(
        None,
        "Check the fast kernels with the sizes of this model. Default: the sizes of the model that the benchmark uses.",
    )
    device: Device = Section.HARDWARE.flag("auto", str(DeviceFlags.model_fields["device"].description))
    dtype: Dtype = Section.HARDWARE.flag("auto", str(DeviceFlags.model_fields["dtype"].description))
