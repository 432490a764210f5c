//! Descriptions of a message's bytes: contiguous, a list of pieces, or callbacks.

use std::any::TypeId;
use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::ptr::NonNull;

use weftline_core::memory::{Region, copy, copy_shared};
use weftline_core::{Error, ErrorKind, Result};

use crate::element::{Element, element_size};
use crate::erased::Erased;
use crate::unwind::contain;

/// What a callback returns to fail its operation.
pub type CallbackError = Box<dyn std::error::Error + Send + Sync>;

/// Produces a message's bytes on demand. An error or a panic fails that one operation.
pub trait Pack: Send + Erased {
    /// The message's length. It is asked once.
    fn packed_len(&self) -> usize;

    /// Fills all of `out` with the bytes from `offset` on. Ranges come in any order, and may come again.
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<(), CallbackError>;
}

/// Consumes a message's bytes as they arrive. An error or a panic fails that one operation.
///
/// ```
/// # use weftline::{CallbackError, Tag, Target, Unpack};
/// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
/// # let mut worker = context.worker()?;
/// # let peer = worker.add_peer(&worker.address().clone());
/// struct FirstColumn<'a>(&'a mut [[u8; 2]]);
///
/// impl Unpack for FirstColumn<'_> {
///     fn capacity(&self) -> usize {
///         self.0.len()
///     }
///
///     fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError> {
///         self.0[offset..].iter_mut().zip(bytes).for_each(|(row, &byte)| row[0] = byte);
///         Ok(())
///     }
/// }
///
/// let mut rows = [[0; 2]; 3];
/// worker.send(peer, Tag(7), &[1, 2, 3])?;
/// worker.recv(Tag(7), Target::unpacked(&mut FirstColumn(&mut rows)))?;
/// assert_eq!(rows, [[1, 0], [2, 0], [3, 0]]);
/// # Ok::<_, weftline::Error>(())
/// ```
pub trait Unpack: Send + Erased {
    /// The longest message that it takes. It is asked once.
    fn capacity(&self) -> usize;

    /// Takes the bytes from `offset` on. Ranges come in any order, and each byte once.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError>;
}

/// The borrowed buffer of a send or a put.
///
/// `&[u8]`, `&[u8; N]`, `&Vec<u8>`, `&str` and a [`MemorySlice`](crate::MemorySlice) convert into one by themselves. For
/// numbers and structs, use [`Source::typed`].
#[doc(alias("send buffer", "datatype"))]
pub struct Source<'a>(pub(crate) Data, PhantomData<&'a [u8]>);

/// The borrowed buffer of a receive or a get.
///
/// `&mut [u8]`, `&mut [u8; N]`, `&mut Vec<u8>` and a [`MemorySlice`](crate::MemorySlice) convert into one by themselves.
/// For numbers and structs, use [`Target::typed`]. A borrowed `Vec` is a slice like any other: it offers its length and
/// not its capacity, and it keeps that length.
#[doc(alias = "receive buffer")]
pub struct Target<'a> {
    pub(crate) data: Data,
    /// A message must be a multiple of this many bytes.
    pub(crate) element_size: usize,
    /// Whether it was made from a vector that has capacity and no length.
    is_only_capacity: bool,
    _borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Source<'a> {
    /// # Safety
    /// The region lies in a `Memory` that lives for `'a`.
    pub(crate) unsafe fn shared(region: Region) -> Self {
        Self(Data::shared(region), PhantomData)
    }

    /// The bytes of a slice, an array or a vector of [elements](Element). Nothing is copied.
    ///
    /// ```
    /// # use weftline::{Source, Tag, Target};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let (sent, mut received) = (vec![0.5f64, 1.5], [0.0f64; 8]);
    /// worker.send(peer, Tag(7), Source::typed(&sent))?;
    /// let status = worker.recv(Tag(7), Target::typed(&mut received))?;
    /// assert_eq!(received[..status.count::<f64>()], sent);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline]
    pub fn typed<T: Element>(elements: &'a [T]) -> Self {
        Self::from(zerocopy::IntoBytes::as_bytes(elements))
    }

    /// A buffer of several pieces, which are sent one after another. The list is copied, and the bytes are not.
    ///
    /// ```
    /// # use weftline::{Source, Tag, Target};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// # use std::io::{IoSlice, IoSliceMut};
    /// worker.send(peer, Tag(7), Source::gather(&[IoSlice::new(b"he"), IoSlice::new(b"llo")]))?;
    ///
    /// let (mut head, mut tail) = ([0; 4], [0; 1]);
    /// worker.recv(Tag(7), Target::scatter(&mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)]))?;
    /// assert_eq!((&head, &tail), (b"hell", b"o"));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    pub fn gather(pieces: &[IoSlice<'a>]) -> Self {
        let regions = pieces.iter().map(|piece| Region::host(piece.as_ptr().cast_mut(), piece.len()));
        Self(Data::list(regions), PhantomData)
    }

    /// A buffer whose bytes `packer` produces.
    pub fn packed(packer: &'a mut dyn Pack) -> Self {
        let len = packer.packed_len();
        // SAFETY: only the lifetime changes, and `Source<'a>` keeps the borrow that it stood for.
        let packer = unsafe { std::mem::transmute::<NonNull<dyn Pack + 'a>, NonNull<dyn Pack>>(packer.into()) };
        Self(Data::indirect(len, Layout::Pack(packer)), PhantomData)
    }

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// They are initialised, and nothing writes or frees them during `'a`. With no bytes, any pointer will do.
    #[inline]
    pub unsafe fn from_raw_parts(start: *const u8, len: usize) -> Self {
        Self(Data::flat(Region::host(start.cast_mut(), len)), PhantomData)
    }
}

impl<'a> Target<'a> {
    #[inline(always)]
    fn of_bytes(data: Data) -> Self {
        Self { data, element_size: 1, is_only_capacity: false, _borrow: PhantomData }
    }

    /// # Safety
    /// The region lies in a `Memory` that lives for `'a`.
    pub(crate) unsafe fn shared(region: Region) -> Self {
        Self::of_bytes(Data::shared(region))
    }

    /// The bytes of a slice, an array or a vector of [elements](Element). Nothing is copied.
    ///
    /// A receive of a message that is not a whole number of these elements fails with
    /// [`PartialElement`](ErrorKind::PartialElement). [`Status::count`](crate::Status::count) says how many came.
    #[inline]
    pub fn typed<T: Element, B: AsMut<[T]> + ?Sized>(elements: &'a mut B) -> Self {
        let is_only_capacity = typeid::of::<B>() == TypeId::of::<Vec<T>>() && {
            // SAFETY: `B` is `Vec<T>`, as was just compared.
            let vector = unsafe { &*std::ptr::from_ref(elements).cast::<Vec<T>>() };
            vector.is_empty() && vector.capacity() > 0
        };
        let elements = elements.as_mut();
        // Any bytes are a valid `T`, so the operation may write what it likes.
        let data = Data::flat(Region::host(elements.as_mut_ptr().cast(), size_of_val(elements)));
        Self { data, element_size: element_size::<T>(), is_only_capacity, _borrow: PhantomData }
    }

    /// The bytes that a get fills. An empty vector with capacity is refused, since its caller expects bytes to come.
    #[inline(always)]
    pub(crate) fn for_get(self) -> Result<Data> {
        if self.is_only_capacity { Err(get_into_capacity()) } else { Ok(self.data) }
    }

    /// A buffer of several pieces, which are filled one after another.
    pub fn scatter(pieces: &'a mut [IoSliceMut<'_>]) -> Self {
        Self::of_bytes(Data::list(pieces.iter_mut().map(|piece| Region::host(piece.as_mut_ptr(), piece.len()))))
    }

    /// A buffer that passes the bytes to `unpacker`.
    pub fn unpacked(unpacker: &'a mut dyn Unpack) -> Self {
        let len = unpacker.capacity();
        // SAFETY: only the lifetime changes, and `Target<'a>` keeps the borrow that it stood for.
        let unpacker = unsafe { std::mem::transmute::<NonNull<dyn Unpack + 'a>, NonNull<dyn Unpack>>(unpacker.into()) };
        Self::of_bytes(Data::indirect(len, Layout::Unpack(unpacker)))
    }

    /// The `len` bytes at `start`, which need not be initialised.
    ///
    /// # Safety
    /// They are valid for writes, and nothing else uses them during `'a`. With no bytes, any pointer will do.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        Self::of_bytes(Data::flat(Region::host(start, len)))
    }
}

#[cold]
fn get_into_capacity() -> Error {
    let message = "a get reads as many bytes as its buffer's length, and this Vec has capacity but a length of 0; give \
                   it a length, as with `vec![0; n]` or `resize`, or pass a slice if no bytes are wanted";
    Error::new(ErrorKind::Argument, message)
}

impl<'a, B: AsRef<[u8]> + ?Sized> From<&'a B> for Source<'a> {
    #[inline]
    fn from(bytes: &'a B) -> Self {
        let bytes = bytes.as_ref();
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::from_raw_parts(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a, B: AsMut<[u8]> + ?Sized> From<&'a mut B> for Target<'a> {
    #[inline]
    fn from(bytes: &'a mut B) -> Self {
        Self::typed(bytes)
    }
}

/// A buffer that is allocated when its receive has matched, and the message's length is known.
pub(crate) trait Grow {
    /// The bytes for a message of `len` bytes. They may be fewer.
    fn grow(&mut self, len: usize) -> Data;
}

enum Layout {
    /// Pieces that are not empty, each with its offset in the message.
    List(Vec<(usize, Region)>),
    /// Contiguous bytes of a `Memory`, which others may write meanwhile, so that no slice of them is ever made.
    Shared,
    /// Contiguous bytes of a receive whose message must be a multiple of this size. The fast paths pass them by.
    Elements(usize),
    /// No bytes yet. `make_room` replaces it.
    Growing(NonNull<dyn Grow>),
    Pack(NonNull<dyn Pack>),
    Unpack(NonNull<dyn Unpack>),
}

/// A `Source` or a `Target` without its lifetime.
///
/// Whoever takes one out of either promises that the borrow lasts until the operation has finished; the
/// engine touches it only until then, and calls `read` only on a source and `write` only on a target.
pub(crate) struct Data {
    /// With a list or a callback, only the length counts.
    whole: Region,
    layout: Option<Box<Layout>>,
}

// SAFETY: it stands for borrowed bytes, which are `Send`, or for a callback, whose trait demands `Send`.
unsafe impl Send for Data {}

impl Default for Data {
    #[inline]
    fn default() -> Self {
        Self::flat(Region::host(std::ptr::null_mut(), 0))
    }
}

impl Data {
    #[inline]
    pub fn flat(whole: Region) -> Self {
        Self { whole, layout: None }
    }

    pub fn shared(whole: Region) -> Self {
        Self { whole, layout: Some(Box::new(Layout::Shared)) }
    }

    fn indirect(len: usize, layout: Layout) -> Self {
        Self { whole: Region::host(std::ptr::null_mut(), len), layout: Some(Box::new(layout)) }
    }

    pub fn list(regions: impl Iterator<Item = Region>) -> Self {
        let mut len = 0;
        let mut place = |region: Region| {
            len += region.len;
            (len - region.len, region)
        };
        let pieces: Vec<_> = regions.filter(|region| region.len > 0).map(&mut place).collect();
        match pieces[..] {
            [] => Self::default(),
            [(_, only)] => Self::flat(only),
            _ => Self::indirect(len, Layout::List(pieces)),
        }
    }

    /// The target of a receive that `buffer` allocates for. It stays where it is until the receive has matched.
    pub fn growing(buffer: &mut (dyn Grow + 'static)) -> Self {
        Self::indirect(0, Layout::Growing(buffer.into()))
    }

    /// Tells the target of a receive how long its message is.
    #[inline]
    pub fn make_room(&mut self, len: usize) {
        if let Some(Layout::Growing(buffer)) = self.layout.as_deref_mut() {
            // SAFETY: the buffer is still borrowed exclusively (see the type).
            *self = unsafe { buffer.as_mut() }.grow(len);
        }
    }

    /// The same bytes, for a message that must be a multiple of `size` bytes. They no longer count as `contiguous`.
    pub fn with_element_size(self, size: usize) -> Self {
        Self { layout: Some(Box::new(Layout::Elements(size))), ..self }
    }

    #[inline]
    pub fn element_size(&self) -> usize {
        if let Some(&Layout::Elements(size)) = self.layout.as_deref() { size } else { 1 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.whole.len
    }

    /// The bytes, if they are contiguous, nobody else touches them, and any length that fits will do.
    #[inline]
    pub fn contiguous(&self) -> Option<Region> {
        self.layout.is_none().then_some(self.whole)
    }

    /// The bytes, if they are contiguous. They may be shared, as may a `run`.
    #[inline]
    pub fn region(&self) -> Option<Region> {
        matches!(self.layout.as_deref(), None | Some(Layout::Shared | Layout::Elements(_))).then_some(self.whole)
    }

    /// The contiguous memory from `offset` on, at most `limit` bytes of it; `None` for callbacks.
    pub fn run(&self, offset: usize, limit: usize) -> Option<Region> {
        match self.layout.as_deref() {
            None | Some(Layout::Shared | Layout::Elements(_)) => Some(self.whole.part(offset, limit)),
            Some(Layout::List(pieces)) => {
                let (start, piece) = pieces[pieces.partition_point(|piece| piece.0 <= offset) - 1];
                Some(piece.part(offset - start, limit))
            }
            Some(_) => None,
        }
    }

    /// Calls `visit` with each run within `len` bytes from `offset`, and the bytes before it.
    fn each_run(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, Region)) {
        let mut done = 0;
        while let Some(run) = self.run(offset + done, len - done).filter(|run| run.len > 0) {
            visit(done, run);
            done += run.len;
        }
    }

    /// Fills `out` with the bytes from `offset` on.
    #[inline(always)]
    pub fn read(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        if self.layout.is_some() {
            return self.read_indirect(offset, out);
        }
        let run = self.whole.part(offset, out.len());
        // SAFETY: the source is still borrowed (see the type), `part` stays within it and `out`, and `out`
        // is the library's own memory.
        unsafe { copy(run.start, out.as_mut_ptr(), run.len) };
        Ok(())
    }

    fn read_indirect(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        if let Some(Layout::Pack(packer)) = self.layout.as_deref_mut() {
            // SAFETY: the packer is still borrowed exclusively (see the type).
            return guard("pack", out.len(), || unsafe { packer.as_mut() }.pack(offset, out));
        }
        // SAFETY: as in `read`; `each_run` visits no more than `out.len()` bytes.
        self.each_run(offset, out.len(), |at, run| unsafe { copy_shared(run.start, out[at..].as_mut_ptr(), run.len) });
        Ok(())
    }

    /// Stores `bytes` from `offset` on, leaving out what does not fit.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let run = self.whole.part(offset, bytes.len());
        if self.layout.is_some() {
            return self.write_indirect(offset, &bytes[..run.len]);
        }
        // SAFETY: the target is still borrowed exclusively (see the type), so `bytes` is elsewhere, and
        // `part` stays within both.
        unsafe { copy(bytes.as_ptr(), run.start, run.len) };
        Ok(())
    }

    fn write_indirect(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        if let Some(Layout::Unpack(unpacker)) = self.layout.as_deref_mut() {
            // SAFETY: the unpacker is still borrowed exclusively (see the type).
            return guard("unpack", bytes.len(), || unsafe { unpacker.as_mut() }.unpack(offset, bytes));
        }
        // SAFETY: as in `write`; `each_run` visits no more than `bytes.len()` bytes.
        self.each_run(offset, bytes.len(), |at, run| unsafe { copy_shared(bytes[at..].as_ptr(), run.start, run.len) });
        Ok(())
    }
}

/// Runs a callback over `len` bytes, unless there are none, so that no panic unwinds through the engine.
fn guard(name: &str, len: usize, callback: impl FnOnce() -> Result<(), CallbackError>) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    let failure = |cause: std::fmt::Arguments| Error::new(ErrorKind::Callback, format!("the {name} callback {cause}"));
    let panicked = |panic| failure(format_args!("panicked: {panic}"));
    let Err(error) = contain(callback).map_err(panicked)? else { return Ok(()) };
    // The error's `Display` is the caller's code too.
    let described = contain(|| failure(format_args!("failed: {error}")));
    Err(described.unwrap_or_else(panicked).with_source(error))
}

impl std::fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Source of {} bytes", self.0.len())
    }
}

impl std::fmt::Debug for Target<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Target of {} bytes", self.data.len())
    }
}
