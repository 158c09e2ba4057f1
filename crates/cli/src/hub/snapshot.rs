//! One commit of a model or a data set, and the fetching of its files.

use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, bail, ensure};
use tightfit_model::Error as ModelError;
use tightfit_model::internal::{CONFIG_FILE, has_weights, read_gguf_header};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, read_json, write_json};
use tightfit_trainer::{DataRepository, Error, Repository};

use super::cache::{self, Cache};
use super::client::{Client, FileName, KnownModelError, Listing, Lookup, RemoteFile};
use super::retry::{Failure, with_retries};
use super::{DATA_SETS, DEFAULT_REVISION, download, environment, gguf, unavailable};

const TOKENIZER_FILE: &str = "tokenizer.json";

/// One commit of a model. A cached revision is used as it is, with no look for a newer commit.
pub struct Snapshot {
    id: String,
    commit: String,
    folder: PathBuf,
    cache: Cache,
    client: Client,
    /// Whether the weights and the tokenizer were cached from the start, so that the hub is not needed.
    is_fully_cached: bool,
    /// Why the hub is not asked, and what to do about that.
    offline_reason: OnceLock<String>,
}

/// Keeps a copy of what is read.
struct Recorded<'a, R> {
    reader: R,
    bytes: &'a mut Vec<u8>,
}

impl<R: Read> Read for Recorded<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(out)?;
        self.bytes.extend(&out[..len]);
        Ok(len)
    }
}

/// Why the hub may not be asked, if the environment forbids it.
fn forbidden_reason() -> Option<String> {
    environment::offline_variable().map(|variable| format!("{variable} is set. Unset it to download"))
}

/// The commit that `revision` stands for, from the cache or else from the hub.
fn resolve(id: &str, revision: &str, cache: &Cache, client: &Client) -> Result<String> {
    if let Some(commit) = cache.commit_of(revision) {
        return Ok(commit);
    }
    if let Some(reason) = forbidden_reason() {
        let what = if cache.has_model() { format!("revision {revision} of {id}") } else { "it".into() };
        bail!("{what} is not in the Hugging Face cache, and {reason}");
    }
    match client.look_up(FileName { id, revision, file: CONFIG_FILE })? {
        Lookup::Found(remote) => {
            cache.note_commit(revision, &remote.commit);
            Ok(remote.commit)
        }
        Lookup::Absent { .. } if revision == DEFAULT_REVISION => {
            bail!(
                "the hub has no model of that name with a {CONFIG_FILE}. Check the name or, for a GGUF file, add its quantization, as in {id}:Q4_K_M"
            )
        }
        Lookup::Absent { .. } => {
            bail!("the hub has no {CONFIG_FILE} in revision {revision} of {id}. Check the name and the revision")
        }
    }
}

impl Snapshot {
    /// Settles the commit of a branch, a tag or a commit, and fetches its config.
    pub fn open(id: &str, revision: &str) -> Result<Self> {
        let cache = Cache::new(id)?;
        let was_cached = cache.has_model();
        // A mistyped folder looks like an id, and is the likelier cause unless the model is known.
        Self::open_in(cache, id, revision).map_err(|error| {
            if was_cached || error.is::<KnownModelError>() {
                error
            } else {
                anyhow!("there is no folder {id}, and {error:#}")
            }
        })
    }

    /// Settles the commit in the same way, and finds the GGUF file that `choice` names in it.
    pub fn open_gguf(id: &str, revision: &str, choice: &str) -> Result<(Self, String)> {
        let cache = Cache::new(id)?;
        let client = Client::new();
        let cached = |commit: String| Some((gguf::choose(id, &cache.files(&commit), choice).ok()?, commit));
        let (file, commit) = match (cache.commit_of(revision).and_then(cached), forbidden_reason()) {
            (Some(found), _) => found,
            (None, Some(reason)) => bail!("{choice} of {id} is not in the Hugging Face cache, and {reason}"),
            (None, None) => {
                let Listing { commit, files, .. } =
                    client.list(id, cache.commit_of(revision).as_deref().unwrap_or(revision))?;
                cache.note_commit(revision, &commit);
                (gguf::choose(id, &files, choice)?, commit)
            }
        };
        Ok((Self::of_commit(id, commit, cache, client), file))
    }

    /// Settles the commit of a data set in the same way, and lists its files.
    pub fn open_data(id: &str, revision: &str) -> Result<DataRepository> {
        let cache = Cache::new(id)?;
        let client = Client::new();
        let commit = cache.commit_of(revision);
        let cached = commit.as_ref().and_then(|commit| read_json::<Listing>(&cache.listing(commit)).ok());
        let Listing { commit, files, card } = match (cached, forbidden_reason()) {
            (Some(listing), _) => listing,
            (None, Some(reason)) => bail!("it is not in the Hugging Face cache, and {reason}"),
            (None, None) => {
                let listing = client.list(id, commit.as_deref().unwrap_or(revision))?;
                cache.note_commit(revision, &listing.commit);
                // A cache that cannot be written to works without it.
                let _ = write_json(&cache.listing(&listing.commit), &listing);
                listing
            }
        };
        Ok(DataRepository { repository: Box::new(Self::of_commit(id, commit, cache, client)), files, card })
    }

    fn of_commit(id: &str, commit: String, cache: Cache, client: Client) -> Self {
        let offline_reason = forbidden_reason().map(OnceLock::from).unwrap_or_default();
        let folder = cache.snapshot(&commit);
        Self { id: id.into(), is_fully_cached: false, offline_reason, commit, folder, cache, client }
    }

    /// Downloads a GGUF file up to the end of its header, as `path`.
    fn download_header(&self, file: &str, path: &Path) -> Result<()> {
        let header = with_retries(&|| 0, || {
            let (body, _) = self.client.get(FileName { id: &self.id, revision: &self.commit, file }, 0)?;
            let mut header = Vec::new();
            match read_gguf_header(Recorded { reader: BufReader::new(body), bytes: &mut header }, file.as_ref()) {
                Ok(()) => Ok(header),
                Err(error @ ModelError::File(FileError::Read { .. })) => Err(Failure::Transient(error.into(), None)),
                Err(error) => Err(Failure::Permanent(error.into())),
            }
        })?;
        let mut out = AtomicFile::create(path)?;
        out.write_all(&header).map_err(FileError::writing(path))?;
        Ok(out.commit()?)
    }

    fn open_in(cache: Cache, id: &str, revision: &str) -> Result<Self> {
        let client = Client::new();
        let commit = resolve(id, revision, &cache, &client)?;
        let folder = cache.snapshot(&commit);
        let has_tokenizer = folder.join(TOKENIZER_FILE).exists() || cache.is_known_absent(&commit, TOKENIZER_FILE);
        let snapshot = Self {
            is_fully_cached: has_tokenizer && has_weights(&folder),
            ..Self::of_commit(id, commit, cache, client)
        };
        snapshot.fetch(CONFIG_FILE)?;
        Ok(snapshot)
    }

    /// `None` if the commit lacks the file, or if the cache has to do.
    fn look_up(&self, name: FileName<'_>) -> Result<Option<RemoteFile>> {
        if self.offline_reason.get().is_some() {
            return Ok(None);
        }
        let answer = if self.is_fully_cached { self.client.look_up_once(name) } else { self.client.look_up(name) };
        match answer {
            Ok(Lookup::Found(remote)) => Ok(Some(remote)),
            Ok(Lookup::Absent { commit }) => {
                if commit.as_ref() == Some(&self.commit) {
                    self.cache.note_absent(&self.commit, name.file);
                }
                Ok(None)
            }
            Err(error) if self.is_fully_cached => {
                note!("Using {} as it is cached, since {error:#}", self.id);
                self.offline_reason.get_or_init(|| format!("{error:#}"));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Whether the hub had `file`.
    fn download(&self, file: &str) -> Result<bool> {
        let Self { id, commit, .. } = self;
        ensure!(cache::is_inner_path(file), "{file:?} is not the name of a file inside {id}");
        let name = FileName { id, revision: commit, file };
        let Some(remote) = self.look_up(name)? else { return Ok(false) };
        ensure!(
            remote.commit == *commit,
            "the hub offers {file} of {id} from commit {}, not {commit}. Check HF_ENDPOINT and any proxy",
            remote.commit
        );
        let _lock = self.cache.lock(&remote.etag);
        // Another process may have fetched it while this one waited.
        if self.folder.join(file).exists() {
            return Ok(true);
        }
        let blob = self.cache.blob(&remote.etag);
        if !blob.exists() {
            download::download(&format!("{file} of {id}"), &remote, &blob, &|start| self.client.get(name, start))?;
        }
        self.cache.link(commit, file, &remote.etag)?;
        Ok(true)
    }
}

impl Repository for Snapshot {
    fn id(&self) -> &str {
        &self.id
    }

    fn commit(&self) -> &str {
        &self.commit
    }

    fn folder(&self) -> &Path {
        &self.folder
    }

    fn fetch(&self, file: &str) -> Result<(), Error> {
        // A record that such a file is absent is more likely wrong than right, so the hub is asked regardless.
        let is_there = self.folder.join(file).exists() || self.download(file).map_err(unavailable)?;
        if is_there { Ok(()) } else { Err(self.missing(file)) }
    }

    fn fetch_if_present(&self, file: &str) -> Result<bool, Error> {
        if self.folder.join(file).exists() {
            return Ok(true);
        }
        if self.cache.is_known_absent(&self.commit, file) {
            return Ok(false);
        }
        self.download(file).map_err(unavailable)
    }

    fn fetch_gguf_header(&self, file: &str) -> Result<PathBuf, Error> {
        let path = self.cache.header(&self.commit, file);
        if !path.exists() && self.offline_reason.get().is_some() {
            return Err(self.missing(file));
        }
        if !path.exists() {
            self.download_header(file, &path).map_err(unavailable)?;
        }
        Ok(path)
    }

    fn missing(&self, file: &str) -> Error {
        let Self { id, commit, .. } = self;
        unavailable(match self.offline_reason.get() {
            Some(reason) => anyhow!("{file} of {id} at commit {commit} is not in the Hugging Face cache, and {reason}"),
            None if id.starts_with(DATA_SETS) => anyhow!("the hub lists {file} of {id}, but does not have it"),
            None => anyhow!("{id} has no {file}. Choose a model that is published in transformers' safetensors layout"),
        })
    }
}
