"""MiniGrid levels as a table of states. MiniGrid itself plays each move the first time."""

import numpy as np

LOST, WON, _UNTRIED = -1, -2, -3
_CAPACITY = 2_000_000  # pages are taken only as they are filled


class GridTable:
    def __init__(self, make_env, levels):
        self._envs = [make_env(level) for level in levels]
        self.actions = int(self._envs[0].action_space.n)
        self.limit = self._envs[0].unwrapped.max_steps
        self.observations = np.empty((_CAPACITY, *self._envs[0].observation_space.shape), "f4")
        self._moves = np.full((_CAPACITY, self.actions), _UNTRIED)
        self._numbers, self._places, self._doors, self._keys, firsts = {}, [], [], [], []
        for index, (env, level) in enumerate(zip(self._envs, levels, strict=True)):
            observation, _ = env.reset(seed=level.start_level)
            cells = [cell for cell in env.unwrapped.grid.grid if cell]
            self._doors.append([cell for cell in cells if cell.type == "door"])
            self._keys.append([cell for cell in cells if cell.type == "key"])
            firsts.append(self._number(index, observation))
        self.firsts = np.array(firsts)

    def _number(self, index, observation):
        grid, doors = self._envs[index].unwrapped, self._doors[index]
        states = ((door.is_open, door.is_locked) for door in doors)
        place = (index, tuple(grid.agent_pos), grid.agent_dir, grid.carrying, *states)
        if place not in self._numbers:
            self._numbers[place] = len(self._places)
            self.observations[len(self._places)] = observation
            self._places.append(place)
        return self._numbers[place]

    def step(self, states, actions):
        """The next states, or LOST or WON."""
        untried = self._moves[states, actions] == _UNTRIED
        for state, action in zip(states[untried], actions[untried], strict=True):
            index, position, direction, carried, *doors = self._places[state]
            grid = self._envs[index].unwrapped
            grid.agent_pos, grid.agent_dir, grid.step_count = position, direction, 0
            grid.carrying = carried
            for key in self._keys[index]:  # no task has the action that drops one elsewhere
                grid.grid.set(*key.init_pos, None if key is carried else key)
            for door, was in zip(self._doors[index], doors, strict=True):
                door.is_open, door.is_locked = was
            observation, reward, ended, _, _ = self._envs[index].step(action)
            outcome = WON if reward else LOST
            self._moves[state, action] = outcome if ended else self._number(index, observation)
        return self._moves[states, actions]
