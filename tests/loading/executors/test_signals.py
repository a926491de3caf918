"""Signals that reach a trainer which goes on running."""

import pytest
from support import run_script

# `os.fork` runs the hooks of any library, such as logging's and filelock's, and drops their errors.
PRELUDE = """
        import faulthandler, os, signal, threading, time, chainer, chainer_ext

        def make(dataset=range(4)):
            return chainer_ext.ToggleableShufflingMultiprocessIterator(
                dataset, 2, shuffle=False, n_processes=1, start_method="fork")

        def send(*numbers):
            for number in numbers:
                os.kill(os.getpid(), number)
                time.sleep(0.05)
"""


def test_interrupts_at_any_moment_leave_the_stream_right(tmp_path):
    script = """
        import random, signal, numpy, chainer, chainer_ext

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        dataset = chainer.datasets.TransformDataset(
            range(101), lambda i: numpy.full(700, i + numpy.random.rand()))
        serial = chainer_ext.ToggleableShufflingSerialIterator(dataset, 4, seed=0)
        iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
            dataset, 4, seed=0, n_processes=2, start_method="fork")
        iterator.next(), serial.next()  # What is imported on first use is not ours to test.
        signal.signal(signal.SIGALRM, interrupt)
        chance, armed, interrupts = random.Random(0), False, 0
        while interrupts < 300:
            delay = chance.choice([0, 0, 0, 2e-4, 2e-2]) * chance.uniform(0.05, 1)
            signal.setitimer(signal.ITIMER_REAL, delay)
            batch = None
            try:
                armed = True
                batch = iterator.next()
                armed = False
            except KeyboardInterrupt:
                armed = False
                interrupts += 1
            if iterator.epoch_detail != serial.epoch_detail:
                expected = serial.next()
                assert batch is None or numpy.array_equal(batch, expected)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(numpy.array_equal(iterator.next(), serial.next()))
    """
    done = run_script(tmp_path, script)
    assert done.stdout == "True\n"
    assert "fork callback" not in done.stderr


@pytest.mark.parametrize("moment", ["before", "after_in_parent"])
def test_signals_during_a_fork_are_neither_lost_nor_break_its_hooks(moment, tmp_path):
    script = f"""
        def hook():
            if not events:
                send(signal.SIGINT, signal.SIGUSR1)
                events.append("hook ended")

        events = []
        signal.signal(signal.SIGUSR1, lambda *_: events.append("handled"))
        # Like those of BLAS or CUDA, it takes the signals that the main thread masks.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.register_at_fork({moment}=hook)
        iterator = make()
        try:
            iterator.next()
        except KeyboardInterrupt:
            print(events, iterator.next())
    """
    done = run_script(tmp_path, PRELUDE + script)
    assert done.stdout == "['hook ended', 'handled'] [0, 1]\n"
    assert "KeyboardInterrupt" not in done.stderr


def test_a_second_ctrl_c_ends_a_fork_hook_that_is_stuck(tmp_path):
    script = """
        os.register_at_fork(before=lambda: (send(signal.SIGINT, signal.SIGINT), time.sleep(1000)))
        try:
            make().next()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(tmp_path, PRELUDE + script, timeout=60).stdout == "interrupted\n"


def test_a_newborn_worker_leaves_ctrl_c_to_the_trainer(tmp_path):
    script = """
        import multiprocessing.util
        multiprocessing.util.register_after_fork(send, lambda _: send(signal.SIGINT))
        print(make().next())
    """
    done = run_script(tmp_path, PRELUDE + script)
    assert (done.stdout, done.stderr) == ("[0, 1]\n", "")


def test_the_scripts_handlers_survive_in_the_trainer_and_in_workers(tmp_path):
    script = """
        def handler(*_):
            calls.append(1)

        def example(i):
            send(signal.SIGUSR1)
            return len(calls), signal.getsignal(signal.SIGUSR1) is handler

        calls = []
        signal.signal(signal.SIGUSR1, handler)
        faulthandler.register(signal.SIGINT, all_threads=False)  # Python cannot see this one.
        print(make(chainer.datasets.TransformDataset(range(2), example)).next())
        send(signal.SIGINT)
        print(example(0))
    """
    done = run_script(tmp_path, PRELUDE + script)
    assert done.stdout == "[(1, True), (2, True)]\n(1, True)\n"
    assert done.stderr.count("most recent call first") == 1


def test_a_handler_that_raises_anywhere_leaves_the_trainers_generators_whole(tmp_path):
    script = """
        import random, signal, numpy, chainer, chainer_ext

        def draws(between):
            numpy.random.seed(1), random.seed(1), numpy.random.randn(), random.gauss(0, 1)
            between()
            return *numpy.random.randn(3), random.gauss(0, 1), random.random(), chainer.config.train

        def example(i):
            chainer.config.train = False
            return numpy.random.randn(), random.gauss(0, 1)

        def interrupted():
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    iterator.next()
            except KeyboardInterrupt:
                pass

        dataset = chainer.datasets.TransformDataset(range(9), example)
        iterator = chainer_ext.SerialIterator(dataset, 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        expected, wrong = draws(list), 0
        for delay in numpy.linspace(5e-5, 4e-4, 2000):
            wrong += draws(interrupted) != expected
        print(wrong)
    """
    assert run_script(tmp_path, script).stdout == "0\n"


def test_an_interrupt_at_any_instruction_leaves_numpys_lock_free(tmp_path):
    script = """
        import concurrent.futures, faulthandler, itertools, sys, numpy, chainer, chainer_ext

        def trace(frame, event, _):
            if frame.f_code.co_filename.endswith(("_globals.py", "_locks.py")):
                frame.f_trace_opcodes = True
                if event == "opcode" and next(instructions) == moment:
                    raise KeyboardInterrupt
                return trace

        faulthandler.dump_traceback_later(60, exit=True)
        iterator = chainer_ext.SerialIterator(chainer.datasets.TransformDataset(range(9), int), 1)
        other_thread = concurrent.futures.ThreadPoolExecutor(1)
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants that before `settrace`.
        for moment in itertools.count():
            instructions = itertools.count()
            iterator.reset()
            sys.settrace(trace)
            try:
                iterator.next()
                break
            except KeyboardInterrupt:
                other_thread.submit(numpy.random.rand).result()
        sys.settrace(None)
        print(moment)
    """
    assert int(run_script(tmp_path, script).stdout) > 100
