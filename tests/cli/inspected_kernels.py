import tilewright as tw
from tilewright import lang


def double(x):
    return x + x


@tw.kernel
def axpy(a: float, x: lang.Tensor, y: lang.Tensor):
    i = lang.global_index()
    if i < x.shape[0]:
        y[i] = a * x[i] + y[i]


@tw.kernel
def staged(x: lang.Tensor, size: lang.Constant[int], function=double):
    stage = lang.shared(x.dtype, (size,))
    i = lang.thread_index()
    stage[i] = x[i, 0]
    lang.sync_block()
    x[i, 0] = function(stage[size - 1 - i])


@tw.kernel
def spilling(x: lang.Tensor):
    held = [x[i] for i in range(128)]
    lang.sync_block()
    for i, value in enumerate(held):
        x[lang.thread_index() + i] = value


@tw.kernel
def load_box(source: lang.TensorMap):
    box = lang.shared(source.dtype, source.box_dim, alignment=1024)
    lang.tma_load(box, source, (0, 0), lang.mbarriers(1)[0])


@tw.kernel
def broken(x: lang.Tensor):
    x[0] = x.no_such_attribute


@tw.kernel
def serialized(x: lang.Tensor):
    sums = lang.registers("float32", 4, 0)
    matrix = lang.wgmma_descriptor(lang.shared("float16", (64, 16)), leading_bytes=128, stride_bytes=256)
    lang.wgmma_fence()
    for i in range(2):
        lang.wgmma(sums, matrix, matrix, "float16")
        x[i] = sums[0]
    lang.wgmma_commit()
    lang.wgmma_wait(0, sums)
