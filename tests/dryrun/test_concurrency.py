"""A script's threads and children are followed, and no wait outlasts the scan."""

from programs import FIT, NET

HEAD = "import concurrent.futures, multiprocessing as mp, queue, threading, time\n" + NET + FIT
SCRIPTS = {
    "spawned": "p = mp.get_context('spawn').Process(target=lambda: fit(Net(), 3))\np.start()\np.join()",
    "never_joined": "mp.Process(target=lambda: fit(Net(), 3)).start()",
    "subclass": "class Run(mp.Process):\n    def run(self):\n        fit(Net(), 3)\nRun().start()",
    "thread": "threading.Thread(target=lambda: fit(Net(), 3)).start()",
    "pool": "with mp.Pool(2) as pool:\n    fit(Net(), sum(pool.map(abs, [-1, -2])))",
    "executor": "fit(Net(), concurrent.futures.ProcessPoolExecutor().submit(abs, -3).result())",
    "library_threads": "fit(Net(), concurrent.futures.ThreadPoolExecutor().submit(abs, -3).result())",
    "keyword": "torch.multiprocessing.start_processes(fn=lambda rank: fit(Net(), 3), nprocs=2)",
    "consumer_first": """
box = mp.Queue()
def feed():
    while True:
        box.put(3)
children = [mp.Process(target=lambda: fit(Net(), box.get())), mp.Process(target=feed, daemon=True)]
for child in children:
    child.start()
children[0].join()
""",
    "server": """
mine, theirs = mp.Pipe()
def serve():
    while True:
        theirs.send(theirs.recv() + 1)
(server := mp.Process(target=serve)).start()
mine.send(1), mine.send(mine.recv())
size = mine.recv()
server.terminate()
fit(Net(), size)
""",
    "empty_queue": "for _ in range(100):\n    queue.Queue().get()\nfit(Net(), 3)",
    "long_timeout": "try:\n    mp.Queue().get(timeout=900)\nexcept queue.Empty:\n    fit(Net(), 3)",
    "idle_library_thread": """
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(int).result()
for _ in range(100):
    threading.Event().wait()
fit(Net(), 3)
""",
    "heartbeat": """
def beat():
    while True:
        time.sleep(60)
threading.Thread(target=beat, daemon=True).start()
mp.Event().wait()
fit(Net(), 3)
""",
}


def test_each_way_of_running_at_once(repo):
    for name, script in SCRIPTS.items():
        repo.write(f"{name}.py", (HEAD + script + "\n").replace("Net", f"Net_{name}"))
    scan = repo.scan(*(f"{name}.py" for name in SCRIPTS), "--timeout", "60")
    seen = {name: [scan.setup(f"Net_{name}", key) for key in ("batch_size", "loss")] for name in SCRIPTS}
    assert seen == {name: [3, "cross_entropy"] for name in SCRIPTS}
