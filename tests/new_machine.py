"""A user's new Python environment and home, with a package index on loopback."""

import http.server
import os
import site
import subprocess
import sys
import threading

from support import PROCGEN_WHEEL, ROOT

UV = ROOT / ".tools/uv/bin/uv"
PLAY = "from seedsched.envs import ProcgenEnv; env = ProcgenEnv(); env.reset(); print(env.engine)"


class Index(http.server.ThreadingHTTPServer):
    """Serves `wheel` as Procgen's. While `flowing` is clear, a download stalls half way."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.wheel, self.downloads = PROCGEN_WHEEL.read_bytes(), 0
        self.flowing = threading.Event()
        self.flowing.set()
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *client):
        """Tests kill clients on purpose."""

    def stop(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_wheel = self.path.endswith(".whl")
        link = f'<a href="/{PROCGEN_WHEEL.name}">{PROCGEN_WHEEL.name}</a>'
        self.body = self.server.wheel if is_wheel else link.encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if is_wheel else "text/html")
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        half = len(self.body) // 2
        self.wfile.write(self.body[:half])
        if self.path.endswith(".whl"):
            self.server.downloads += 1
            self.server.flowing.wait()
        self.wfile.write(self.body[half:])

    def log_message(self, *message):
        pass


class Machine:
    """Has the packages of the tests' own environment, but not Procgen's library.

    `hide` names packages that it lacks, and `processor` stands in for another kind of machine.
    """

    def __init__(self, folder, *, uv=False, hide=(), processor=None):
        self.env, self.home = folder / "env", folder / "home"
        self.home.mkdir(parents=True)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        by_uv = [UV, "venv", "--quiet", "--no-cache", "--offline", "--python", sys.executable]
        by_python = [sys.executable, "-m", "venv", "--without-pip"]
        subprocess.run([*(by_uv if uv else by_python), self.env], check=True)
        lines = [f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()]
        lines += [f"import sys; sys.modules[{name!r}] = None" for name in ("procgen", *hide)]
        if processor:
            lines.append(f"import platform; platform.machine = lambda: {processor!r}")
        (next(self.env.glob("lib/*/site-packages")) / "tests.pth").write_text("\n".join(lines))
        self.python, self.store = self.env / "bin/python", self.home / ".cache/seedsched"
        # No setting of the real machine applies, so no test can reach a real index.
        foreign = ("PIP_", "UV", "SEEDSCHED_", "XDG_")
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(foreign) and not name.lower().endswith("_proxy")
        }
        self.variables |= {"HOME": str(self.home), "PIP_CONFIG_FILE": os.devnull, "UV": "no-uv"}
        self.variables |= {"SEEDSCHED_PROCGEN_FETCH": "0"}

    def allow_fetching(self, **index_settings):
        del self.variables["SEEDSCHED_PROCGEN_FETCH"]
        self.variables |= {name: str(value) for name, value in index_settings.items()}

    def start(self, *arguments, prefix=(), **variables):
        return subprocess.Popen(
            [*prefix, self.python, *map(str, arguments)],
            env=self.variables | {name: str(value) for name, value in variables.items()},
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            done = subprocess.CompletedProcess(arguments, status, *process.communicate())
        assert process.returncode == status, done.stdout + done.stderr
        return done

    def play(self, **variables):
        return self.run("-c", PLAY, **variables)

    def cli(self, *arguments, **options):
        return self.run("-m", "seedsched", *arguments, **options)

    def refused(self, *arguments, **options):
        """The one message that follows any line on fetching."""
        lines = self.cli(*arguments, status=2, **options).stderr.splitlines()
        [message] = [line for line in lines if not line.startswith("Fetching")]
        return message
