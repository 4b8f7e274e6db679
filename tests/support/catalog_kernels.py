"""Small kernels for the tests of the catalog. Each leaves a mark in its result that shows which one ran."""

import contextlib
import operator

import tilewright as tw
from tilewright import catalog, lang

VECTOR = tw.TensorAttributes("float32", (1,))


@contextlib.contextmanager
def registered(kernel_class):
    catalog.register(kernel_class)
    try:
        yield
    finally:
        catalog.unregister(kernel_class)


def named(args, name, **keywords):
    (kernel,) = tw.find_kernels(args, filter=lambda metadata: metadata.name == name, **keywords)
    return kernel


@tw.kernel
def plus_one(a: lang.Tensor, out: lang.Tensor):
    i = lang.global_index()
    if i < out.shape[0]:
        out[i] = a[i] + 1


@tw.kernel
def plus_one_with_scratch(a: lang.Tensor, out: lang.Tensor, scratch: lang.Tensor):
    i = lang.global_index()
    if i < out.shape[0]:
        scratch[i] = 7
        out[i] = a[i] + 1


class PlusOne(catalog.LanguageKernel):
    """Takes the place of a copy of a float32 vector."""

    operation = tw.ElementwiseArguments
    alignment, threads = 4, 32

    @classmethod
    def generate_kernels(cls, args):
        vector = tw.TensorAttributes("float32", (1,), alignment=cls.alignment)
        design = catalog.KernelDesign((cls.threads,))
        yield cls(tw.KernelMetadata("plus_one", cls, {"a": vector, "out": vector}, design=design))

    def compile(self, args):
        return self.build(args, plus_one_with_scratch if self.workspace_bytes(args) else plus_one, block=self.threads)

    def launch(self, args, workspace):
        arrays = [args.a, args.out] if workspace is None else [args.a, args.out, workspace]
        return catalog.Launch(*arrays, grid=-(-args.out.shape[0] // self.threads))


class WithScratch(PlusOne):
    def workspace_bytes(self, args):
        return args.out.shape[0]


class Recorder(catalog.Kernel):
    """Takes the place of an add of float32 vectors on the host, and only notes what it is given."""

    operation = tw.ElementwiseArguments
    implements = operator.add

    def __init__(self):
        super().__init__(tw.KernelMetadata("recorder", type(self), dict.fromkeys(("a", "b", "out"), VECTOR)))
        self.compiles, self.runs = 0, []

    @classmethod
    def generate_kernels(cls, args):
        yield cls()

    def compile(self, args):
        self.compiles += 1
        return tw.Artifact(b"\x00\xffpayload\n", {"text": "größe", "sizes": [1, 2]})

    def execute(self, args, artifact, stream, workspace):
        self.runs.append(artifact)
