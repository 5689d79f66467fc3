//! A server on loopback that answers as much of HTTP, GCS and Azure as a scan asks for.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;

const TIME: &str = "Sat, 01 Feb 2025 10:00:00 GMT";

/// What happens to an answer halfway through its bytes.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Closes,
    Stalls,
}

#[derive(Default)]
struct State {
    /// By bucket and path, each with a number for its version.
    files: BTreeMap<String, (Vec<u8>, usize)>,
    writes: usize,
    faults: Vec<Fault>,
}

pub struct Server {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let state = Arc::clone(&shared);
                std::thread::spawn(move || serve(connection, &state));
            }
        });
        Self { url, state }
    }

    pub fn put(&self, path: &str, bytes: Vec<u8>) {
        let state = &mut *self.state.lock();
        state.writes += 1;
        state.files.insert(path.into(), (bytes, state.writes));
    }

    /// Spoils so many of the next reads.
    pub fn spoil(&self, fault: Fault, reads: usize) {
        self.state.lock().faults = vec![fault; reads];
    }
}

fn serve(mut connection: TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let request = lines.next()?;
    let (method, target, _) = request.split(' ').collect_tuple()?;
    let header = |line: String| {
        line.split_once(": ")
            .map(|(k, v)| (k.to_lowercase(), v.to_owned()))
    };
    let headers: HashMap<_, _> = lines.map_while(header).collect();
    let url = url::Url::parse(&format!("http://server{target}")).ok()?;
    let query: HashMap<_, _> = url.query_pairs().collect();
    // GCS's client escapes a whole path.
    let path = url.path()[1..].replace("%2F", "/").replace("%2E", ".");

    let mut state = state.lock();
    let (mut fault, mut more) = (None, String::new());
    let (status, body) = match (state.files.get(&path).cloned(), query.get("prefix")) {
        (_, Some(prefix)) => (
            200,
            list(&state, &path, prefix, query.contains_key("comp")).into(),
        ),
        (None, _) => (404, Vec::new()),
        (Some((bytes, version)), _) => {
            more = format!("ETag: \"{version}\"\r\nLast-Modified: {TIME}\r\n");
            let is_wanted = |tag: &String| tag.trim_matches('"') == version.to_string();
            match headers.get("range").and_then(|it| it[6..].split_once('-')) {
                _ if !headers.get("if-match").is_none_or(is_wanted) => (412, Vec::new()),
                None => (200, bytes),
                Some((first, last)) => {
                    let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
                    more += &format!("Content-Range: bytes {first}-{last}/{}\r\n", bytes.len());
                    fault = state.faults.pop();
                    (206, bytes[first..=last].to_vec())
                }
            }
        }
    };
    drop(state);
    let len = body.len();
    let head =
        format!("HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {len}\r\n{more}\r\n");
    let sent = match (method, fault) {
        ("HEAD", _) => 0,
        (_, Some(_)) => len / 2,
        (_, None) => len,
    };
    connection
        .write_all(&[head.as_bytes(), &body[..sent]].concat())
        .ok()?;
    if let Some(Fault::Stalls) = fault {
        // Until the client gives up.
        connection.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

fn list(state: &State, bucket: &str, prefix: &str, is_azure: bool) -> String {
    let bucket = format!("{}/", bucket.trim_end_matches('/'));
    let entries = state.files.iter().filter_map(|(path, (bytes, version))| {
        let name = path
            .strip_prefix(&bucket)
            .filter(|it| it.starts_with(prefix))?;
        let size = bytes.len();
        Some(match is_azure {
            // Azure's tags have quotes only in headers.
            true => format!(
                "<Blob><Name>{name}</Name><Properties><Last-Modified>{TIME}</Last-Modified>\
                 <Etag>{version}</Etag><Content-Length>{size}</Content-Length>\
                 <Content-Type>x/y</Content-Type></Properties></Blob>"
            ),
            false => format!(
                "<Contents><Key>{name}</Key><LastModified>2025-02-01T10:00:00.250Z</LastModified>\
                 <ETag>\"{version}\"</ETag><Size>{size}</Size></Contents>"
            ),
        })
    });
    let entries: String = entries.collect();
    match is_azure {
        true => format!("<EnumerationResults><Blobs>{entries}</Blobs></EnumerationResults>"),
        false => format!("<ListBucketResult>{entries}</ListBucketResult>"),
    }
}
