"""What seedsched is compared with."""

import multiprocessing
import random

import numpy as np


class DensePLR:
    """From the formula: every draw recomputes the whole distribution."""

    def __init__(self, size, temperature=0.1, staleness=0.1):
        self.rng, self.rho = np.random.default_rng(0), staleness
        self.scores, self.last_played = self.rng.random(size), np.arange(size, dtype=float)
        self.clock = size
        self.rank_weights = np.arange(1.0, size + 1) ** (-1 / temperature)
        self.rank_weights /= self.rank_weights.sum()

    def episodes(self, count):
        for _ in range(count):
            by_score = np.empty(len(self.scores))
            by_score[np.argsort(-self.scores)] = self.rank_weights
            stale = self.clock - self.last_played
            mixed = (1 - self.rho) * by_score + self.rho * stale / stale.sum()
            level = self.rng.choice(len(mixed), p=mixed)
            self.clock += 1
            self.scores[level], self.last_played[level] = random.random(), self.clock
        return count


class Syllabus:
    """Its PLR sampler, with every level seen."""

    def __init__(self, size):
        from syllabus.curricula import DirectPrioritizedLevelReplay
        from syllabus.task_space import DiscreteTaskSpace

        self.curriculum = DirectPrioritizedLevelReplay(
            DiscreteTaskSpace(size), num_processes=1, task_sampler_kwargs_dict={"replay_prob": 1.0}
        )
        self.sampler = self.curriculum._task_sampler
        self.sampler.unseen_task_weights[:] = 0
        self.sampler.task_scores[:] = np.random.default_rng(0).random(size)
        self.sampler.task_staleness[:] = np.arange(size)

    def episodes(self, count):
        for _ in range(count):
            score = random.random()
            self.sampler.update_task_score(0, self.sampler.sample(), score, score, 100)
        return count

    def episodes_from_another_process(self, count, lanes=64):
        """As its sync wrapper does, with a task in flight for each lane and no scores to send."""
        from syllabus.core import make_multiprocessing_curriculum

        if not hasattr(self, "served"):
            self.served = make_multiprocessing_curriculum(self.curriculum)
            for _ in range(lanes):
                self.served.components.put_update(
                    {"update_type": "noop", "metrics": None, "request_sample": True}
                )
            self.orders, theirs = multiprocessing.Pipe()
            arguments = (self.served.components, theirs)
            self.process = multiprocessing.get_context("fork").Process(
                target=_syllabus_worker, args=arguments, daemon=True
            )
            self.process.start()
        self.orders.send(count)
        while not self.orders.poll(0.005):
            self.served.components.get_metrics()  # drains a queue that would otherwise fill
        return self.orders.recv()

    def close(self):
        self.process.kill()
        self.served.stop()


def _syllabus_worker(components, orders):
    while count := orders.recv():
        for _ in range(count):
            task = components.get_task()["next_task"]
            update = {
                "update_type": "episode",
                "metrics": (1.0, 100, task, 0.0),
                "env_id": 0,
                "request_sample": True,
            }
            components.put_update([update])
        orders.send(count)


def bare_server(ports):
    """A gRPC server that does nothing but answer."""
    import asyncio

    import grpc

    async def echo(request, context):
        return request

    async def serve():
        server = grpc.aio.server()
        methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", methods)])
        ports.put(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        await server.wait_for_termination()

    asyncio.run(serve())
