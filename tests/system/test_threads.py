"""Our threads must not abort a process that is exiting, nor hold on to its tensors."""

import subprocess
import sys

import pytest

from tests.support.images import photos, write_files

UNCLOSED_LOADER = """
import sys, torch
from harness import open_loader

class Products:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return sum(torch.ones(128, 128) @ torch.ones(128, 128) for _ in range(30))

options = sys.argv[1:]
dataset = None if "data=image_folder" in options else Products()
loader = open_loader("device=cpu", "batch_size=4", *options, dataset=dataset)
batches = iter(loader)
next(batches)
"""

STUCK_THREAD = """
import time
from harness.system import threads

threads._EXIT_WAIT_S = 0.5
threads.StoppableThread("stuck", lambda: time.sleep(600)).start()
tidy = threads.StoppableThread("tidy", lambda: print("stopped", tidy.stopping.wait()))
tidy.start()
"""

LATE_EXIT_HANDLER = """
import atexit

@atexit.register
def read_the_rest():
    print(loader.state_dict()["position"])
    try:
        list(batches)
    except Exception as error:
        print(error)
"""


def output_of_clean_exit(script, *arguments):
    command = sys.executable, "-c", script, *arguments
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_script_may_end_in_mid_epoch_without_closing_its_loader(workers):
    assert output_of_clean_exit(UNCLOSED_LOADER, f"backend.workers={workers}") == ""


@pytest.mark.slow
@pytest.mark.dali
@pytest.mark.parametrize("options", [[], ["data.dali_reader=external"]])
def test_a_script_may_end_while_dali_reads_ahead(tmp_path, options):
    data = "data=image_folder", f"data.path={write_files(tmp_path, photos())}"
    assert output_of_clean_exit(UNCLOSED_LOADER, *data, "backend=dali_cpu", *options) == ""


@pytest.mark.slow
def test_an_exit_handler_gets_the_state_and_does_not_wait_for_a_stopped_thread():
    output = output_of_clean_exit(LATE_EXIT_HANDLER + UNCLOSED_LOADER, "backend.workers=1")
    assert output.startswith("1\nThis iteration is over")


@pytest.mark.slow
def test_a_stuck_thread_holds_up_neither_the_exit_nor_the_other_threads():
    assert output_of_clean_exit(STUCK_THREAD) == "stopped True\n"


COLLECTED_WHILE_SAMPLED = """
import gc, threading, time
from harness.system.threads import frame_of

class Cycle:
    def __init__(self): self.me, self.local = self, threading.local()
    def __del__(self): time.sleep(0)

def look():
    for _ in range(3000):
        Cycle()
        assert frame_of(threading.main_thread().ident)

gc.set_threshold(1)
threads = [threading.Thread(target=look) for _ in range(3)]
for thread in threads: thread.start()
for thread in threads: thread.join()
was_on = gc.isenabled()
gc.disable()
frame_of(None)
print(was_on, gc.isenabled())
"""


def test_looking_at_a_thread_survives_a_collection_and_leaves_the_collector_as_it_was():
    assert output_of_clean_exit(COLLECTED_WHILE_SAMPLED) == "True False\n"
