"""Starts that really differ. Maxima differ in the eigenvalues of F, in the channels that the states follow,
and in which variances are 0."""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d

from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.kalman.system import Matrices
from thmm_ext.models.ldm import start

PERIODOGRAM_FRAMES = 4096


class Proposals:
    """No proposal changes what is `given`. `first` is the usual start."""

    def __init__(
        self,
        first: Matrices,
        given: dict[str, Float64Array],
        initial: str | None,
        sample: Batch,
        rng: np.random.Generator,
    ) -> None:
        self.first, self.given, self.initial, self.sample, self.rng = first, given, initial, sample, rng
        self.channels, self.longest = start.describe(sample), int(sample.lengths.max())
        self.kinds = [self.variances]
        if "transition_matrices" not in given:
            self.kinds = [self.modes, self.variances, self.modes, self.modes]
        if "observation_matrices" not in given and sample.n_features > 1:
            self.kinds[1:2] = [self.following, self.variances, self.following]
        self._count = 0
        self._turns = dict[str, list[int]]()

    def enough(self) -> tuple[int, int]:
        """How many starts a search needs at least, and how many of them should agree on the best maximum."""
        d, n = self.first.observation_matrices.shape
        if self.kinds == [self.variances]:
            return 2 * n + d + 1, 2
        return (2 + 3 * d, 3) if n == 1 else (10 * n, 4)

    def __next__(self) -> Matrices:
        self._count += 1
        return self.kinds[(self._count - 1) % len(self.kinds)]()._replace(**self.given)

    def _turn(self, kind: str, count: int) -> int:
        """One of so many, each of which has its turn before any has another."""
        self._turns[kind] = self._turns.get(kind) or self.rng.permutation(count).tolist()
        return self._turns[kind].pop()

    def variances(self) -> Matrices:
        """The usual coefficients, with the noise shared out anew among states and channels."""
        Q, R = self.first.transition_covariance, self.first.observation_covariance
        n, d, logs = len(Q), len(R), self.rng.uniform(-3.5, -1, len(Q) + len(R))  # of factors on deviations
        turn = self._turn("variances", 2 * n + d)
        if turn >= n + d:  # one state with next to no noise
            logs[:] = np.where(np.arange(n + d) == turn - n - d, -7, 0)
        elif d == 1 or turn < n:  # one source of noise that leads
            logs[turn] = 0
            logs[n:] *= d == 1
        else:  # one channel with little noise
            logs *= np.arange(n + d) == turn
        states, channels = np.split(np.exp(logs), [len(Q)])
        return self.first._replace(
            transition_covariance=Q * states * states[:, None],
            observation_covariance=R * channels * channels[:, None],
        )

    def following(self) -> Matrices:
        """States that are guessed from a few of the channels."""
        d, n = self.first.observation_matrices.shape
        order = self.rng.permutation(d)
        chosen = np.unique(
            [self._turn("following", d), *order[: self.rng.integers(n - 1, n + 1) if n > 1 else 0]]
        )
        return start.regressions(self.channels, self.sample, n, self.given, self.rng, self.initial, chosen)

    def modes(self) -> Matrices:
        """Independent decays and cycles, drawn at random."""
        rng, (d, n), noise = self.rng, self.first.observation_matrices.shape, self.channels.noise
        F, visible, k = np.zeros((n, n)), np.ones(n), 0
        while k < n:
            size, kind = 1 - (self.longest + 1) ** -rng.uniform(0.1, 1), rng.random()
            if k + 1 < n and kind < 0.4:
                angle = self._frequency(sharp=size > 0.9)
                cosine, sine = size * np.cos(angle), size * np.sin(angle)
                F[k : k + 2, k : k + 2] = [[cosine, -sine], [sine, cosine]]
                visible[k : k + 2], k = np.sqrt(1 - size**2) / 2, k + 2
            elif kind > 0.7 and k + 1 == n:
                F[k, k], visible[k], k = -size, np.sqrt(1 - size**2) / 4, k + 1
            else:
                F[k, k], visible[k], k = size, (1 - size**2) ** rng.uniform(0, 0.5), k + 1
        H = np.sqrt(noise)[:, None] * rng.standard_normal((d, n)) * visible
        R = np.diag(noise * np.exp(rng.uniform(-4, 0, d) * (rng.random(d) < 1 / d)))
        Q, P = np.eye(n), np.diag(1 / (1 - (F**2).sum(axis=1)))
        if (own := self.given.get("observation_matrices")) is not None:  # in a basis where H is that one
            inverse = np.linalg.pinv(own / np.sqrt(noise)[:, None]) / np.sqrt(noise)
            basis = (
                rng.standard_normal((n, n)) * np.sqrt(self.first.transition_covariance.diagonal())[:, None]
            )
            basis += inverse @ (H - own @ basis)
            F, Q, P = basis @ F @ np.linalg.pinv(basis), basis @ basis.T, basis @ P @ basis.T
        return Matrices(F, H, Q, R, np.zeros(n), self.channels.mean, np.zeros(n), P)

    def _frequency(self, sharp: bool) -> float:
        """Any, for a broad peak. A narrow one is only found from close by, so it goes where the data has one."""
        if not sharp:
            return np.pi * self.rng.random() ** 2
        return np.pi * (self.rng.choice(len(self._peaks), p=self._peaks) + 1) / len(self._peaks)

    @cached_property
    def _peaks(self) -> Float64Array:
        """Probabilities of the frequencies above 0, by the periodogram and by its height over its surroundings."""
        frames = self.channels.frames[:PERIODOGRAM_FRAMES] / np.sqrt(self.channels.variance)
        power = (np.abs(np.fft.rfft(frames, 4 * len(frames), axis=0)[1:]) ** 2).sum(axis=1) + 1e-12
        peaks = np.array([power, power / gaussian_filter1d(power, len(power) / 20)]) ** 3
        return (peaks / peaks.sum(axis=1, keepdims=True)).mean(axis=0)
