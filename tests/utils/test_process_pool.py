"""The worker pool, and training and prediction inside a host program that has its own threads and global state."""

import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab import StanceModel
from stancelab.utils.process_pool import ProcessPool, can_fork
from tests.helpers import run_subprocess, write_rows
from tests.training_helpers import TINY_SETTINGS, convert_rows_to_columns, get_doc_code_blocks, make_separable_rows

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
TRAIN_COLUMNS = convert_rows_to_columns(make_separable_rows(["cats"], 40))


def train_model(model_name, seed=0):
    settings = TINY_SETTINGS | {"trainer.max_epochs": 3}
    return stancelab.train(TRAIN_COLUMNS, model=model_name, embeddings="random", seed=seed, settings=settings)


def return_result_slowly(item, send_message):
    """Return `item`, and make the worker pause in the middle of writing that result to its pipe."""

    def send_in_two_chunks(connection, data, original_send=Connection._send):
        original_send(connection, data[:8])
        time.sleep(0.6)
        original_send(connection, data[8:])

    Connection._send = send_in_two_chunks
    return item


def sleep_ten_minutes(item, send_message):
    time.sleep(600)


def kill_current_process(item, send_message):
    os.kill(os.getpid(), signal.SIGKILL)


@requires_linux
@pytest.mark.parametrize("worker_function", [return_result_slowly, sleep_ten_minutes])
def test_process_pool_terminates_on_keyboard_interrupt(worker_function):
    termination_event = threading.Event()

    def interrupt_pool():
        pool = ProcessPool(worker_function, 2, "fork")
        with pytest.raises(KeyboardInterrupt), pool.terminate_on_error(""):
            for item in range(3):
                pool.submit(item)
            time.sleep(0.3)
            raise KeyboardInterrupt
        termination_event.set()

    threading.Thread(target=interrupt_pool, daemon=True).start()
    assert termination_event.wait(timeout=100)


@requires_linux
def test_process_pool_reports_killed_worker_with_hint():
    pool = ProcessPool(kill_current_process, 2, "fork")
    with pytest.raises(stancelab.StanceError, match=r"memory\. Hint"), pool.terminate_on_error("Hint."):
        pool.submit(0).result()


@requires_linux
@pytest.mark.parametrize(("thread_count", "gpu_count", "expected"), [(1, 0, True), (2, 0, False), (1, 1, False)])
def test_can_fork_requires_single_thread_without_gpu(monkeypatch, thread_count, gpu_count, expected):
    monkeypatch.setattr("stancelab.utils.runtime._is_cli_process", False)
    monkeypatch.setattr("threading.active_count", lambda: thread_count)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count)
    assert can_fork() == expected


@pytest.mark.slow
def test_train_in_concurrent_threads_equals_serial_training():
    def compute_probabilities(model_name, seed):
        return train_model(model_name, seed).predict_proba(TRAIN_COLUMNS["text"])

    model_names = ["tan", "tan", "svm", "svm"]
    seeds = [0, 1, 0, 1]
    with ThreadPoolExecutor(4) as executor:
        concurrent_probabilities = list(executor.map(compute_probabilities, model_names, seeds))
    serial_probabilities = list(map(compute_probabilities, model_names, seeds))
    np.testing.assert_array_equal(concurrent_probabilities, serial_probabilities)


@pytest.mark.parametrize("model_name", ["tan", "svm", "majority", "ensemble"])
def test_pickle_after_prediction_preserves_model_outputs(model_name):
    trained_model = train_model(model_name)
    trained_model.save("model")
    for model in (trained_model, StanceModel.load("model")):
        expected_probabilities = model.predict_proba(TRAIN_COLUMNS["text"])
        expected_explanation = model.explain("it says yes")
        unpickled_model = pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(unpickled_model.predict_proba(TRAIN_COLUMNS["text"]), expected_probabilities)
        assert unpickled_model.explain("it says yes") == expected_explanation


# A script with no __main__ guard, a background thread as in a notebook, a custom network, and its own Hydra config.
HOST_SCRIPT = """
import csv, gc, logging, os, random, signal, sys, threading, warnings
# Some of these libraries add warning filters on import.
import hydra, numpy as np, pytorch_lightning, requests, sklearn.svm, torch
from hydra.core.global_hydra import GlobalHydra
import stancelab, stancelab.utils.process_pool

def get_global_state():
    loggers = map(logging.getLogger, ("", "pytorch_lightning", "lightning_fabric", "stancelab", "numba", "hydra"))
    return {
        "logging": [(logger.level, logger.handlers[:], logger.propagate, logger.disabled) for logger in loggers],
        "warnings": (warnings.filters[:], warnings.showwarning),
        "csv": (csv.field_size_limit(), csv.list_dialects()),
        "hydra": (GlobalHydra.instance().hydra, hydra.compose("host_config"), str(hydra.version.getbase())),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "process": (torch.get_num_threads(), gc.isenabled(), gc.get_threshold(), sys.path[:], dict(os.environ)),
        "frozen objects": gc.get_freeze_count(),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
    }

def train_custom_network(workers):
    settings = {"cv.folds": 3, "cv.near_copies": False, "trainer.max_epochs": 2, "embeddings.width": 16}
    settings |= {"trainer.workers": workers, "model.net": "mynets.PidRecordingNet"}
    return stancelab.train("posts.csv", embeddings="random", settings=settings)

def pop_worker_pids():
    pids = set(os.listdir("pids"))
    for pid in pids:
        os.remove(f"pids/{pid}")
    return pids - {str(os.getpid())}

threading.Thread(target=threading.Event().wait, daemon=True).start()
os.register_at_fork(before=lambda: print("forked"))
logging.basicConfig(level=logging.WARNING)
hydra.initialize_config_dir(os.getcwd(), version_base="1.2")
initial_state = get_global_state()
serial_model = train_custom_network(1)
stancelab.train("posts.csv", model="svm", settings={"trainer.workers": 1, "cv.near_copies": False})
print("changed state:", [name for name, value in get_global_state().items() if value != initial_state[name]])

os.environ["OMP_NUM_THREADS"] = "2"
stancelab.utils.process_pool._MIN_SECONDS_FOR_SPAWN = 0
parallel_model = train_custom_network("auto")
print("trained in workers:", bool(pop_worker_pids()))
texts = [f"post {index} says yes" for index in range(6000)]
# Each half is small enough to be predicted in this process.
expected = np.concatenate([serial_model.predict_proba(texts[:3000]), serial_model.predict_proba(texts[3000:])])
print("equal probabilities:", np.allclose(parallel_model.predict_proba(texts), expected, atol=1e-6))
print("predicted in workers:", bool(pop_worker_pids()))
"""
PID_RECORDING_NET_SOURCE = """
class PidRecordingNet(MaxPool):
    def represent(self, batch):
        import os
        open(f"pids/{os.getpid()}", "w").close()
        return super().represent(batch)
"""


@requires_linux
@pytest.mark.slow
def test_python_api_in_threaded_host_spawns_workers_without_side_effects():
    Path("pids").mkdir()
    # The script is outside the working directory, so that Python does not put mynets.py on sys.path.
    Path("scripts").mkdir()
    Path("scripts/host.py").write_text(HOST_SCRIPT)
    max_pool_source = get_doc_code_blocks("lightning.md", "Your own net", "python")[0]
    Path("mynets.py").write_text(max_pool_source + PID_RECORDING_NET_SOURCE, encoding="utf-8")
    Path("host_config.yaml").write_text("host_key: 1")
    write_rows("posts.csv", make_separable_rows(["cats"], 40))
    result = run_subprocess(sys.executable, "scripts/host.py", timeout=600)
    assert result.out.splitlines() == [
        "changed state: []",
        "trained in workers: True",
        "equal probabilities: True",
        "predicted in workers: True",
    ]
    assert result.err == ""
