//! Starts model servers on loopback: the real llama-server and Ollama, and mocks of vLLM and TEI.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::small_models::model;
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

/// It may still be loading.
pub fn llama_server_at(port: &str, gguf: &Path, flags: &[&str]) -> Running {
    let address = ["--host", "127.0.0.1", "--port", port, "--threads", "1"];
    start(installed("llama-server").arg("--model").arg(gguf).args(address).args(flags), port)
}

/// With a model of each name.
pub fn ollama(models: &[(&str, &Path)]) -> Running {
    let port = free_port();
    let command = |verb: &str| {
        let mut command = installed("ollama");
        command.arg(verb).env("OLLAMA_HOST", format!("127.0.0.1:{port}")).env("OLLAMA_NO_CLOUD", "1");
        command
    };
    let server = start(&mut command("serve"), &port);
    for (name, gguf) in models {
        let file = server.home.write("Modelfile", format!("FROM {}\nPARAMETER num_thread 1\n", gguf.display()));
        succeed(command("create").args([name, "--file"]).arg(file).env("HOME", &server.home));
    }
    server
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
