"""A connection to the scheduler that rides out its restarts."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import grpc

from ranq._channel import open_channel
from ranq._directions import learn
from ranq._errors import Error, Invalid, Unavailable, from_status
from ranq._profile import load_profile, update_profile
from ranq._token import Token, parse_token

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0
# A try that lasted this long got somewhere, so patience starts afresh.
PROGRESS_SECONDS = 20
# Of several schedulers, none may listen for a few seconds.
FAILOVER_SECONDS = 10
LEARN_SECONDS = 60


class Connection:
    def __init__(self, token: Token, patience: float, profile: Path | None = None) -> None:
        self._token, self._patience, self._profile = token, patience, profile
        self._address, self._learnt_at = "", -math.inf
        self._last_read = token.text
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._has_connected = self._is_closed = False

    def channel(self) -> grpc.Channel:
        with self._lock:
            if self._is_closed:
                raise Error("this Cluster is closed; make a new one")
            if self._channel is None:
                self._reload()
                self._channel, self._address = open_channel(self._token)
                self._has_connected, self._learnt_at = True, -math.inf
            if time.monotonic() - self._learnt_at > LEARN_SECONDS:
                self._channel = self._learn(self._channel)
            return self._channel

    def _reload(self) -> None:
        """Takes what another program has learnt for this login. Another login is not ours."""
        if self._profile is None:
            return
        try:
            old, new = self._token, parse_token(load_profile(self._profile).text)
        except Invalid:
            return
        # A profile that has not changed may know less than we do.
        if new.secret == old.secret and new.text != self._last_read:
            is_redirected = old.addresses != parse_token(old.text).addresses
            self._token = replace(new, addresses=old.addresses) if is_redirected else new
            self._last_read = new.text

    def _learn(self, channel: grpc.Channel) -> grpc.Channel:
        """Follows the scheduler to new addresses and a new CA. Returns the channel to use."""
        old, self._learnt_at = self._token, time.monotonic()
        new = self._token = learn(channel, self._address, old)
        is_saved = new != old and self._profile and update_profile(self._profile, old, new)
        if is_saved and new.ca_fingerprint != old.ca_fingerprint:
            # Its calls show the scheduler that the new CA has been saved here.
            channel, self._address = open_channel(new)
        return channel

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._channel is not None:
                self._channel.close()

    def _forget(self, channel: grpc.Channel | None) -> None:
        """The next call looks for the leader. Other threads' calls on the old channel go on."""
        with self._lock:
            if self._channel is channel and not self._is_closed:
                self._channel = None

    def call(self, work: Callable[[grpc.Channel], T]) -> T:
        """For work that is safe to repeat."""
        [result] = self.stream(lambda channel: [work(channel)])
        return result

    def stream(
        self, work: Callable[[grpc.Channel], Iterable[T]], until: float | None = None
    ) -> Iterator[T]:
        """Starts `work` again after a break, so that must know where to resume.

        `until` is a time on the monotonic clock that takes the place of the usual patience.
        """
        pause, failing_since = FIRST_PAUSE, math.inf
        while True:
            channel, started = None, time.monotonic()
            try:
                channel = self.channel()
                yield from work(channel)
                return
            except grpc.RpcError as failure:
                error = from_status(failure)
            except Unavailable as unreachable:
                error = unreachable
            if not isinstance(error, Unavailable):
                raise error
            self._forget(channel)
            now = time.monotonic()
            if channel is not None and now - started > PROGRESS_SECONDS:
                pause, failing_since = FIRST_PAUSE, now
            failing_since = min(failing_since, now)
            left = self._give_up_at(failing_since, until) - now
            if left <= 0:
                raise error
            time.sleep(min(left, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _give_up_at(self, failing_since: float, until: float | None) -> float:
        usual = failing_since + self._patience if until is None else until
        if self._has_connected:
            return usual
        # A scheduler that was never there is more likely a wrong address than a restart.
        has_standby = len(self._token.addresses) > 1
        return min(usual, failing_since + (FAILOVER_SECONDS if has_standby else 0))
