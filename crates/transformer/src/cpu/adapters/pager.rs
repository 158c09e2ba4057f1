//! Floats for each layer in a temporary file, of which one layer's are in memory.

use std::ops::Range;
use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use tightfit_store::Error;
use tightfit_store::internal::TemporaryFile;

const F32: u64 = size_of::<f32>() as u64;

#[derive(Debug)]
pub(super) struct Pager {
    file: TemporaryFile,
    pages: Vec<Page>,
    /// Room for the longest page. It is allocated when the first is fetched.
    buffer: Vec<f32>,
    /// The layer whose page is in the buffer.
    held: Option<usize>,
    /// Whether the buffer must be written back before it takes another page.
    has_changed: bool,
}

/// One layer's floats.
#[derive(Clone, Debug, Default)]
struct Page {
    /// Their bytes in the file.
    bytes: Range<u64>,
    /// Whether they are all zero, whatever the file holds.
    is_cleared: bool,
}

impl Page {
    fn len(&self) -> usize {
        ((self.bytes.end - self.bytes.start) / F32) as usize
    }
}

impl Pager {
    /// An empty page for each of the `layers`, in a file that will be in `folder`.
    pub fn new(layers: usize, folder: &Path) -> Self {
        let pages = vec![Page::default(); layers];
        Self { file: TemporaryFile::new(folder), pages, buffer: Vec::new(), held: None, has_changed: false }
    }

    /// Adds `len` zeros to a layer's page, which must be the last that has any floats. Returns their bytes' offset.
    pub fn grow(&mut self, layer: usize, len: usize) -> Result<u64, Error> {
        let start = self.file.reserved();
        let page = &mut self.pages[layer];
        if page.bytes.is_empty() {
            page.bytes = start..start;
        }
        assert!(page.bytes.end == start && self.buffer.is_empty(), "pages grow in order, before any is fetched");
        self.file.reserve(start + F32 * len as u64)?;
        page.bytes.end = self.file.reserved();
        Ok(start)
    }

    /// Like [`grow`](Self::grow), with these values.
    pub fn append(&mut self, layer: usize, values: &[f32]) -> Result<(), Error> {
        let offset = self.grow(layer, values.len())?;
        self.file.write(offset, cast_slice(values))
    }

    /// Brings a layer's page into memory.
    pub fn fetch(&mut self, layer: usize) -> Result<(), Error> {
        if self.held == Some(layer) {
            return Ok(());
        }
        self.write_back()?;
        self.held = None;
        if self.buffer.is_empty() {
            self.buffer = vec![0.0; self.pages.iter().map(Page::len).max().unwrap_or(0)];
        }
        let page = &self.pages[layer];
        let values = &mut self.buffer[..page.len()];
        if page.is_cleared {
            values.fill(0.0);
        } else {
            self.file.read(page.bytes.start, cast_slice_mut(values))?;
        }
        self.held = Some(layer);
        Ok(())
    }

    fn write_back(&mut self) -> Result<(), Error> {
        if let Some(layer) = self.held
            && self.has_changed
        {
            let page = &mut self.pages[layer];
            self.file.write(page.bytes.start, cast_slice(&self.buffer[..page.len()]))?;
            page.is_cleared = false;
            self.has_changed = false;
        }
        Ok(())
    }

    /// Has the disk fetch a layer's page in the background, if there is such a layer.
    pub fn read_ahead(&self, layer: usize) {
        if let Some(page) = self.pages.get(layer).filter(|page| !page.is_cleared) {
            self.file.read_ahead(page.bytes.clone());
        }
    }

    pub fn holds(&self, layer: usize) -> bool {
        self.held == Some(layer)
    }

    /// The page of `layer`, which must have been fetched.
    pub fn page(&self, layer: usize) -> &[f32] {
        assert!(self.holds(layer), "a layer is fetched before it is used");
        &self.buffer[..self.pages[layer].len()]
    }

    /// Like [`page`](Self::page). Changes are lost unless it is [told of them](Self::mark_changed).
    pub fn page_mut(&mut self, layer: usize) -> &mut [f32] {
        let len = self.page(layer).len();
        &mut self.buffer[..len]
    }

    /// Has the page in memory written back before another is fetched.
    pub fn mark_changed(&mut self) {
        self.has_changed = true;
    }

    /// Sets every float to zero, without touching the file.
    pub fn clear(&mut self) {
        self.held = None;
        self.has_changed = false;
        for page in &mut self.pages {
            page.is_cleared = true;
        }
    }
}
