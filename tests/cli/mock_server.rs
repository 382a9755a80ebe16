//! A loopback HTTP server whose responses each test supplies.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, LazyLock};
use std::thread;

use serde_json::Value;

use crate::support::{ENCODER, read};

pub struct Incoming {
    pub path: String,
    pub headers: HashMap<String, String>,
    pub body: String,
}

impl Incoming {
    /// The encoder's recorded answers to this request; `None` where it refused.
    pub fn recorded(&self) -> Option<Value> {
        static CASES: LazyLock<Vec<Value>> = LazyLock::new(|| {
            read(format!("{ENCODER}/conformance.jsonl"))
                .lines()
                .map(|line| serde_json::from_str(line).unwrap())
                .collect()
        });
        let request: Value = serde_json::from_str(&self.body).ok()?;
        let same = |case: &&Value| ["state", "questions"].iter().all(|key| case["request"][key] == request[key]);
        CASES.iter().find(same)?.get("expected").cloned()
    }
}

/// `status` may carry more header lines.
pub fn respond(status: &str, body: impl ToString) -> String {
    let body = body.to_string();
    format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())
}

/// Returns the server's URL. `answer` returns the raw response.
pub fn serve(answer: impl Fn(&Incoming) -> String + Send + Sync + 'static) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let answer = Arc::clone(&answer);
            thread::spawn(move || {
                let incoming = receive(&stream);
                stream.write_all(answer(&incoming).as_bytes())
            });
        }
    });
    url
}

fn receive(stream: &TcpStream) -> Incoming {
    let mut stream = BufReader::new(stream);
    let head: Vec<String> = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let headers: HashMap<_, _> = head
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();
    let mut body = String::new();
    stream
        .take(headers.get("content-length").map_or(0, |length| length.parse().unwrap()))
        .read_to_string(&mut body)
        .unwrap();
    Incoming { path: head[0].split(' ').nth(1).unwrap().to_owned(), headers, body }
}
