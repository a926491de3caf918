"""Python imports this at start-up. It starts the emulator when something first imports CuPy."""

import importlib.util
import sys


class StartOnImport:
    def find_spec(self, name, path=None, target=None):
        if name != "cupy":
            return None
        sys.meta_path.remove(self)
        import cuda_kernels
        import cuda_libraries
        import cuda_runtime

        # CuPy's modules take each other's functions as they are imported, so these come first.
        cuda_runtime.install()
        cuda_libraries.install()
        spec = importlib.util.find_spec(name)
        run_module = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run_module(module), cuda_kernels.watch_compiler())
        return spec


sys.meta_path.insert(0, StartOnImport())
