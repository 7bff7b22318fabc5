"""Stand-ins for packages that SGLang imports, and that a text model on a CPU never calls. A call raises."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGES = ("sgl_kernel", "torchvision")
_USES_TORCHVISION_ON_IMPORT = "sglang.srt.multimodal.exact_gpu_image_preprocess"


def _member(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(f"{owner.__name__}.{name}", (), {})


class Absent(type):
    __getattr__ = _member

    def __call__(cls, *args, **kwargs):
        if cls.__name__.endswith("_do_native_uint8_resize_on_cpu"):  # asked on import
            return False
        raise NotImplementedError(f"{cls.__name__} is absent")


class AbsentModule(ModuleType):
    __getattr__ = _member


class Finder:
    """Only for SGLang's own imports: Transformers must still learn that torchvision is missing."""

    def find_spec(self, name, path, target=None):
        importer = sys._getframe(1)
        while importer.f_globals["__name__"].startswith(("importlib", "_frozen")):
            importer = importer.f_back
        if name.partition(".")[0] in _PACKAGES and importer.f_globals["__name__"].startswith("sglang"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
sys.modules[_USES_TORCHVISION_ON_IMPORT] = AbsentModule(_USES_TORCHVISION_ON_IMPORT)
