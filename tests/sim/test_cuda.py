"""The simulated libcuda is as strict as the real one's header says."""

from agent.cuda.kernel import PTX

RETAIN = "cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), {})"
ALLOCATE = "cuda.cuMemAlloc_v2(ctypes.byref(memory := ctypes.c_uint64()), ctypes.c_size_t({}))"
LOAD = "cuda.cuModuleLoadData(ctypes.byref(image := ctypes.c_void_p()), {!r})"
FIND = "cuda.cuModuleGetFunction(ctypes.byref(kernel := ctypes.c_void_p()), image, {!r})"
LAUNCH = (
    "cuda.cuLaunchKernel(kernel, 1, 1, 1, {}, 1, 1, 0, None, (ctypes.c_void_p * 2)"
    "(ctypes.addressof(memory), ctypes.addressof(factor := ctypes.c_uint(10))), None)"
)


def test_calls_work_only_in_order_and_the_kernel_is_really_run(make_node, connect):
    node = make_node(gpus=2)
    client = connect(node)
    assert client(RETAIN.format(1)) == 3
    assert client("cuda.cuInit(0)") == 0
    assert client(RETAIN.format(2)) == 101
    assert client(RETAIN.format(1)) == 0
    assert client(ALLOCATE.format(12)) == 201
    assert client("cuda.cuCtxSetCurrent(context)") == client(ALLOCATE.format(12)) == 0
    running = "[[p.pid for p in nvmlDeviceGetComputeRunningProcesses(gpu(n))] for n in (0, 1)]"
    assert client(running) == [[], [client.process.pid]]

    assert client(LOAD.format(PTX)) == 221
    client(f"bool(ctypes.CDLL('{node.path(node.library_dir / 'libnvidia-ptxjitcompiler.so.1')}'))")
    assert client(LOAD.format(PTX.replace(b"mad.lo", b"mud.lo"))) == 218
    assert client(LOAD.format(PTX)) == 0
    assert (client(FIND.format(b"other")), client(FIND.format(b"mix"))) == (500, 0)

    copy_in = "cuda.cuMemcpyHtoD_v2(memory, numbers := (ctypes.c_uint * 4)(1, 2, 3, 4), ctypes.c_size_t({}))"
    assert (client(copy_in.format(16)), client(copy_in.format(12))) == (1, 0)
    assert (
        client(LAUNCH.format(3)) == client("cuda.cuMemcpyDtoH_v2(numbers, memory, ctypes.c_size_t(12))") == 0
    )
    assert client("list(numbers)") == [10, 21, 32, 4]

    assert client(LAUNCH.format(4)) == 0  # one thread more than there is memory for
    assert client("cuda.cuCtxSynchronize()") == client(ALLOCATE.format(4)) == 700
    assert client("cuda.cuDevicePrimaryCtxRelease_v2(1)") == 0
    assert (client("cuda.cuCtxSynchronize()"), client(running)) == (201, [[], []])


def test_an_exclusive_gpu_takes_one_context_and_faults_strike_by_name(make_node, connect):
    node = make_node(gpus=1)
    first, second = connect(node, initialise=False), connect(node, initialise=False)
    node.set_compute_mode(0, "exclusive_process")
    node.fail(None, "UNKNOWN")
    assert first("cuda.cuInit(0)") == first(RETAIN.format(0)) == 0
    node.fail("cuInit", "SYSTEM_NOT_READY")
    assert second("cuda.cuInit(0)") == 802
    node.clear_faults()
    assert (second("cuda.cuInit(0)"), second(RETAIN.format(0))) == (0, 46)
