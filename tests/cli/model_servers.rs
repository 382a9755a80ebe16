//! Starts model servers on loopback: the real llama-server, Ollama and Triton, and mocks of vLLM and TEI.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::mock_server::{respond, serve};
use crate::small_models::{change, changed_gguf, model};
use crate::support::*;

/// Stops the server when it is dropped.
pub struct Running {
    child: Child,
    pub url: String,
    home: Folder,
}

impl Drop for Running {
    fn drop(&mut self) {
        // Ollama's runners are its children.
        let _ = Command::new("sh").args(["-c", &format!("kill -9 -{}", self.child.id())]).output();
        let _ = self.child.wait();
    }
}

pub fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

fn installed(name: &str) -> Command {
    let program = tools().with_file_name(name).join("bin").join(name);
    assert!(program.exists(), "run scripts/test once: it installs {name}");
    Command::new(program)
}

fn start(command: &mut Command, port: &str) -> Running {
    let home = Folder::new();
    let log = File::create(home.join("log")).unwrap();
    let child = command.env("HOME", &home).stdout(Stdio::null()).stderr(log).process_group(0).spawn().unwrap();
    let (mut server, began) = (Running { child, url: format!("http://127.0.0.1:{port}"), home }, Instant::now());
    while TcpStream::connect(format!("127.0.0.1:{port}")).is_err() {
        let is_starting = server.child.try_wait().unwrap().is_none() && began.elapsed() < Duration::from_secs(120);
        assert!(is_starting, "{command:?} did not start: {}", read(server.home.join("log")));
        std::thread::sleep(Duration::from_millis(50));
    }
    server
}

pub fn llama_server(gguf: &Path, flags: &[&str]) -> Running {
    llama_server_at(&free_port(), gguf, flags)
}

/// Serves each GGUF in the folder, under its file's name.
pub fn llama_router(folder: &Path) -> Running {
    let port = free_port();
    let address = ["--host", "127.0.0.1", "--port", &port, "--threads", "1"];
    start(installed("llama-server").arg("--models-dir").arg(folder).args(address), &port)
}

/// It may still be loading.
pub fn llama_server_at(port: &str, gguf: &Path, flags: &[&str]) -> Running {
    let address = ["--host", "127.0.0.1", "--port", port, "--threads", "1"];
    start(installed("llama-server").arg("--model").arg(gguf).args(address).args(flags), port)
}

/// With a model of each name, set up as "serve with" says for the reference that `record` makes of it.
pub fn ollama(models: &[(&str, &Path)]) -> Running {
    let modelfiles = models.iter().map(|(name, gguf)| (*name, Served::record(gguf).modelfile(gguf)));
    ollama_with(&[], &Vec::from_iter(modelfiles))
}

pub fn ollama_with(variables: &[(&str, &str)], modelfiles: &[(&str, String)]) -> Running {
    let port = free_port();
    let command = |verb: &str| {
        let mut command = installed("ollama");
        command.arg(verb).env("OLLAMA_HOST", format!("127.0.0.1:{port}")).env("OLLAMA_NO_CLOUD", "1");
        command
    };
    let server = start(command("serve").envs(variables.iter().copied()), &port);
    for (name, modelfile) in modelfiles {
        let file = server.home.write("Modelfile", format!("{modelfile}\nPARAMETER num_thread 1\n"));
        succeed(command("create").args([name, "--file"]).arg(file).env("HOME", &server.home));
    }
    server
}

/// A GGUF's reference, and what `record` printed under "serve with".
pub struct Served {
    pub gguf: PathBuf,
    pub reference: PathBuf,
    printed: String,
    _folders: Vec<Folder>,
}

impl Served {
    pub fn record(gguf: &Path) -> Self {
        Self::record_with(gguf, &[])
    }

    pub fn record_with(gguf: &Path, flags: &[&str]) -> Self {
        let folder = Folder::new();
        let reference = folder.join("reference.json");
        let printed = gate!("record", gguf, "--threads", "1", "--output", reference).args(flags).exits(0).stdout;
        Self { gguf: gguf.to_owned(), reference, printed, _folders: vec![folder] }
    }

    /// A model that generates only plain words, with these changes.
    pub fn plain_words(changes: &[&str], flags: &[&str]) -> Self {
        let folder = changed_gguf("plain-words");
        changes.iter().for_each(|kind| change(kind, folder.join("model.gguf")));
        let mut served = Self::record_with(&folder.join("model.gguf"), flags);
        served._folders.push(folder);
        served
    }

    /// Later flags override those of "serve with".
    pub fn llama_server(&self, more: &[&str]) -> Running {
        let line = self.printed.lines().find_map(|line| line.split_once("llama-server --model MODEL.gguf")).unwrap().1;
        llama_server(&self.gguf, &Vec::from_iter(line.split_whitespace().chain(more.iter().copied())))
    }

    pub fn modelfile(&self, gguf: &Path) -> String {
        let is_of_it = |line: &&str| ["FROM ", "PARAMETER ", "TEMPLATE "].iter().any(|it| line.starts_with(it));
        let lines = Vec::from_iter(self.printed.lines().map(str::trim).filter(is_of_it));
        lines.join("\n").replace("MODEL.gguf", gguf.to_str().unwrap())
    }

    /// Its Modelfile, without the lines that have this word.
    pub fn modelfile_without(&self, word: &str) -> String {
        Vec::from_iter(self.modelfile(&self.gguf).lines().filter(|line| !line.contains(word))).join("\n")
    }

    pub fn check(&self, url: &str) -> Invocation {
        gate!("check", "--reference", self.reference, "--url", url, "--wait", "60")
    }

    pub fn explain(&self, url: &str) -> Invocation {
        gate!("explain", self.gguf, "--reference", self.reference, "--url", url, "--wait", "60")
    }
}

/// Passes each request on to a server. `before` may change a request's body, and `after` its reply.
pub fn proxy(
    server: &Running,
    before: fn(&str, &mut Value),
    after: impl Fn(&str, &Value, &mut Value) + Send + Sync + 'static,
) -> String {
    let url = server.url.clone();
    serve(move |incoming| {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let (url, mut body) =
            (format!("{url}{}", incoming.path), serde_json::from_str(&incoming.body).unwrap_or(Value::Null));
        before(&incoming.path, &mut body);
        let mut response =
            if body.is_null() { agent.get(url).call() } else { agent.post(url).send(body.to_string()) }.unwrap();
        let mut reply = serde_json::from_reader(response.body_mut().as_reader()).unwrap_or(Value::Null);
        if response.status().is_success() {
            after(&incoming.path, &body, &mut reply);
        }
        respond(&response.status().to_string(), reply)
    })
}

/// Serves each ONNX graph in the folder, with these lines in its config. See tests/tools/servers/triton.py.
pub fn triton(graphs: &Path, config: &str) -> Running {
    let (port, mut command) = (free_port(), tool("python"));
    command.args(["-B", &format!("{ROOT}/tests/tools/servers/triton.py")]).arg(tools().with_file_name("triton"));
    start(command.arg(&port).arg(graphs).arg(config), &port)
}

/// See tests/tools/servers/mock.py.
pub fn mock(api: &str, name: &str, limit: usize, fault: &str) -> Running {
    let (port, mut command) = (free_port(), tool("python"));
    command.args(["-B", &format!("{ROOT}/tests/tools/servers/mock.py"), api]).arg(model(name));
    start(command.args([&limit.to_string(), &port, fault]), &port)
}

impl Running {
    pub fn check(&self, reference: &Path) -> Invocation {
        gate!("check", "--reference", reference, "--url", self.url)
    }
}
