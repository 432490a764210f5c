//! Requests: our header, which lies just before the caller's own bytes, and a worker's pool and queue of them.
//!
//! An operation that has *finished* has its outcome, and waits in the queue. It *completes* when its status changes and
//! its callback runs, which may call the worker. The worker's lock guards all here but the status.

use std::alloc;
use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_void};
use std::mem::transmute;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI8, Ordering};

use crate::abi::*;
use crate::datatype::Data;
use crate::status::{Result, Status, status, void};
use crate::worker::{Locked, Worker};

pub const HEADER: usize = size_of::<Header>();
/// Requests that are made at once.
const BLOCK: usize = 128;
/// No caller's part of a request is longer than this. Open MPI's has 160 bytes.
const MAX_OWN_BYTES: usize = 1 << 20;

/// What the operation is, which says what its callback takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A send, a put, a get or a flush.
    Send,
    /// An atomic operation. Until it finishes, its `info` is the address and the width of the room for the old value.
    Fetch,
    TagReceive,
    /// A receive from a stream, or of an active message's data.
    ByteReceive,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Custody {
    /// It lies in the caller's own memory.
    Foreign,
    /// It is the pool's, and the caller has it.
    Lent,
    /// The caller has let go of it, so it returns to the pool when it has completed.
    Released,
    Free,
}

#[repr(C, align(8))]
pub struct Header {
    status: AtomicI8,
    pub outcome: Cell<Status>,
    custody: Cell<Custody>,
    pub kind: Cell<Kind>,
    /// weftline's name for a receive, which may be cancelled.
    pub handle: Cell<Option<weftline::Request>>,
    callback: Cell<Option<AnyCallback>>,
    user_data: Cell<Cookie>,
    pub info: Cell<TagInfo>,
    /// The mask and the buffer of a held receive, whose `info` is its tag and its buffer's length.
    pub held: Cell<(u64, *mut u8)>,
    /// In the pool's free list, or in a [`Queue`].
    next: Cell<Option<Request>>,
    worker: NonNull<Worker>,
    /// A buffer that is not contiguous.
    data: Cell<Option<Box<Data>>>,
}

// Open MPI puts a header on its stack, and the caller's own bytes may hold any type.
const _: () = assert!(HEADER.is_multiple_of(16));

/// A request that has not completed, or that the caller has not freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Request(NonNull<Header>);

impl Deref for Request {
    type Target = Header;

    #[inline(always)]
    fn deref(&self) -> &Header {
        // SAFETY: see the type. A pool's memory lasts as long as its worker, and the caller's until the completion.
        unsafe { self.0.as_ref() }
    }
}

/// A request as the caller sees it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct RequestPointer(*mut c_void);

impl RequestPointer {
    #[inline(always)]
    pub fn get(self) -> Result<Request> {
        // SAFETY: C passes only requests that it has been given, behind each of which lies its header.
        unsafe { Request::behind(self.0) }
    }

    /// The request that an operation has returned, unless that was null or an error.
    pub fn of(returned: StatusPointer) -> Option<Self> {
        (returned.addr() as isize > 0).then_some(Self(returned))
    }
}

impl Request {
    #[inline(always)]
    unsafe fn behind(own_bytes: *mut c_void) -> Result<Self> {
        if own_bytes.addr() as isize <= 0 {
            return Err(Status::INVALID_PARAM.because("the request is null or is an error code"));
        }
        // SAFETY: the caller's promise that a header's room lies before it.
        Ok(Self(unsafe { NonNull::new_unchecked(own_bytes.cast::<Header>().sub(1)) }))
    }

    #[inline(always)]
    pub fn as_pointer(self) -> StatusPointer {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    /// The context of weftline's operation.
    #[inline(always)]
    pub fn as_context(self) -> u64 {
        self.0.expose_provenance().get() as u64
    }

    /// # Safety
    /// It is from `as_context`, of a request that has not finished.
    #[inline(always)]
    pub unsafe fn from_context(context: u64) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(context as usize)) })
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        // Pairs with the store in `complete`.
        Status(self.status.load(Ordering::Acquire))
    }

    #[inline(always)]
    pub fn worker<'a>(self) -> &'a Worker {
        // SAFETY: the caller uses no request after it has destroyed the worker.
        unsafe { self.worker.as_ref() }
    }

    /// Keeps a buffer until the completion, and lends it back.
    pub fn hold<'a>(self, data: Data) -> &'a mut Data {
        let data = Box::into_raw(Box::new(data));
        // SAFETY: the box is not touched again until the request completes, when its operation is over.
        unsafe {
            self.data.set(Some(Box::from_raw(data)));
            &mut *data
        }
    }

    #[inline(always)]
    fn prepare(self, param: Param, kind: Kind) -> Self {
        let (callback, user_data) = (param.cb().get().flatten(), param.user_data().get().unwrap_or_default());
        self.kind.set(kind);
        self.callback.set(callback);
        self.user_data.set(user_data);
        self
    }

    /// The one behind it in its queue.
    #[inline(always)]
    pub fn next(self) -> Option<Self> {
        self.next.get()
    }

    pub fn silence(self) {
        self.callback.set(None);
    }

    /// Has the datatype's last word on the outcome.
    #[cold]
    fn finish_data(self, outcome: Status) -> Status {
        let unpacked = self.data.take().map_or(Status::OK, |data| data.finish());
        if outcome == Status::OK { unpacked } else { outcome }
    }

    #[inline(always)]
    fn let_go_of_data(self, outcome: Status) -> Status {
        // SAFETY: nothing else has a reference into the cell.
        if unsafe { &*self.data.as_ptr() }.is_none() { outcome } else { self.finish_data(outcome) }
    }
}

/// Requests in order. Each is in one queue at most.
#[derive(Default)]
pub struct Queue {
    first: Cell<Option<Request>>,
    /// It is stale while there is no first.
    last: Cell<Option<Request>>,
}

impl Queue {
    #[inline(always)]
    pub fn first(&self) -> Option<Request> {
        self.first.get()
    }

    #[inline(always)]
    pub fn push(&self, request: Request) {
        self.append(request, request);
    }

    #[inline(always)]
    fn append(&self, first: Request, last: Request) {
        last.next.set(None);
        match self.first.get().and(self.last.replace(Some(last))) {
            Some(before) => before.next.set(Some(first)),
            None => self.first.set(Some(first)),
        }
    }

    #[inline(always)]
    pub fn pop(&self) -> Option<Request> {
        self.first.get().inspect(|first| self.first.set(first.next.get()))
    }

    /// Moves the requests as far as `last`, which is one of them, to the end of `other`.
    #[inline(always)]
    pub fn move_up_to(&self, last: Request, other: &Self) {
        self.first.replace(last.next.get()).inspect(|&first| other.append(first, last));
    }
}

/// The size of the caller's part of each request, and its hooks.
#[derive(Clone, Copy)]
pub struct Layout {
    each: usize,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl Layout {
    pub fn new(own_bytes: usize, init: Option<RequestHook>, cleanup: Option<RequestHook>) -> Result<Self> {
        if own_bytes > MAX_OWN_BYTES {
            let why = format!("the request size is {own_bytes}, and the limit is {MAX_OWN_BYTES}");
            return Err(Status::INVALID_PARAM.because(why));
        }
        Ok(Self { each: (HEADER + own_bytes).next_multiple_of(64), init, cleanup })
    }

    fn block(self) -> alloc::Layout {
        alloc::Layout::from_size_align(self.each * BLOCK, 64).expect("a request's size is limited")
    }
}

pub struct Requests {
    free: Cell<Option<Request>>,
    finished: Queue,
    layout: Layout,
    blocks: RefCell<Vec<NonNull<u8>>>,
}

fn new_header(worker: &Worker, custody: Custody) -> Header {
    Header {
        status: AtomicI8::new(Status::INPROGRESS.0),
        outcome: Cell::new(Status::OK),
        custody: Cell::new(custody),
        kind: Cell::new(Kind::Send),
        handle: Cell::new(None),
        callback: Cell::new(None),
        user_data: Cell::new(std::ptr::null_mut()),
        info: Cell::new(TagInfo { sender_tag: 0, length: 0 }),
        held: Cell::new((0, std::ptr::null_mut())),
        next: Cell::new(None),
        worker: worker.into(),
        data: Cell::new(None),
    }
}

impl Requests {
    pub fn new(layout: Layout) -> Self {
        Self { free: Cell::new(None), finished: Queue::default(), layout, blocks: RefCell::default() }
    }

    /// A request for an operation with these parameters.
    #[inline(always)]
    pub fn begin(&self, worker: &Worker, param: Param, kind: Kind) -> Result<Request> {
        let request = match param.request().get() {
            // SAFETY: the caller has left room for a header before its own request.
            Some(own_bytes) => unsafe {
                let request = Request::behind(own_bytes)?;
                request.0.write(new_header(worker, Custody::Foreign));
                request
            },
            None => self.take(match self.free.get() {
                Some(request) => request,
                None => self.grow(worker)?,
            }),
        };
        Ok(request.prepare(param, kind))
    }

    /// As `begin`, if the request is to be the pool's and one is free.
    #[inline(always)]
    pub fn begin_quickly(&self, param: Param, kind: Kind) -> Option<Request> {
        let request = self.free.get().filter(|_| !param.request().is_named())?;
        Some(self.take(request).prepare(param, kind))
    }

    #[inline(always)]
    fn take(&self, first_free: Request) -> Request {
        self.free.set(first_free.next.get());
        first_free.custody.set(Custody::Lent);
        first_free.status.store(Status::INPROGRESS.0, Ordering::Relaxed);
        first_free
    }

    /// The caller's part of each request is initialised here, and never on reuse.
    #[cold]
    fn grow(&self, worker: &Worker) -> Result<Request> {
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { alloc::alloc_zeroed(self.layout.block()) }).ok_or(Status::NO_MEMORY)?;
        self.blocks.borrow_mut().push(block);
        for request in self.requests_of(block).rev() {
            // SAFETY: the place is within the new block, and the hook takes the caller's bytes behind it.
            unsafe {
                request.0.write(new_header(worker, Custody::Free));
                self.layout.init.inspect(|init| init(request.as_pointer()));
            }
            self.give_back(request);
        }
        Ok(Request(block.cast()))
    }

    fn requests_of(&self, block: NonNull<u8>) -> impl DoubleEndedIterator<Item = Request> {
        // SAFETY: a block holds that many.
        (0..BLOCK).map(move |at| Request(unsafe { block.add(at * self.layout.each) }.cast()))
    }

    #[inline(always)]
    fn give_back(&self, request: Request) {
        request.custody.set(Custody::Free);
        request.next.set(self.free.replace(Some(request)));
    }

    /// Queues a request whose operation is over.
    #[inline(always)]
    pub fn finish(&self, request: Request, outcome: Status) {
        request.outcome.set(outcome);
        self.finished.push(request);
    }

    #[inline(always)]
    pub fn finished(&self) -> &Queue {
        &self.finished
    }

    /// Completes every finished request, and returns how many there were. The worker's state must not be in use.
    #[inline(always)]
    pub fn complete_finished(&self) -> usize {
        let mut count = 0;
        while let Some(request) = self.finished.pop() {
            self.complete(request, request.outcome.get());
            count += 1;
        }
        count
    }

    /// The worker's state must not be in use.
    #[inline(always)]
    pub fn complete(&self, request: Request, outcome: Status) {
        let status = request.let_go_of_data(outcome);
        let (callback, custody) = (request.callback.get(), request.custody.get());
        let (own_bytes, kind, user_data) = (request.as_pointer(), request.kind.get(), request.user_data.get());
        let (info, length) = (request.info.as_ptr(), request.info.get().length);
        // From here on, another thread may take back a request that lies in the caller's memory.
        request.status.store(status.0, Ordering::Release);
        if let Some(callback) = callback {
            type Sent = unsafe extern "C" fn(*mut c_void, Status, Cookie);
            type Matched = unsafe extern "C" fn(*mut c_void, Status, *const TagInfo, Cookie);
            type Filled = unsafe extern "C" fn(*mut c_void, Status, usize, Cookie);
            // SAFETY: the kind tells the callback's type. The older calls' callbacks lack only the last argument,
            // which C's calling conventions let them ignore.
            unsafe {
                match kind {
                    Kind::TagReceive => transmute::<AnyCallback, Matched>(callback)(own_bytes, status, info, user_data),
                    Kind::ByteReceive => {
                        transmute::<AnyCallback, Filled>(callback)(own_bytes, status, length, user_data)
                    }
                    Kind::Send | Kind::Fetch => transmute::<AnyCallback, Sent>(callback)(own_bytes, status, user_data),
                }
            }
        }
        if custody == Custody::Released {
            self.give_back(request);
        }
    }

    /// Ends a request that the caller will not be given, since its operation was over within the call. Returns what the
    /// call then returns. The worker's state must not be in use.
    #[inline(always)]
    pub fn withdraw(&self, request: Request, outcome: Status) -> StatusPointer {
        let status = request.let_go_of_data(outcome);
        // Open MPI looks at a request in its own memory whatever the call has returned.
        request.status.store(status.0, Ordering::Relaxed);
        if request.custody.get() == Custody::Lent {
            self.give_back(request);
        }
        status.as_pointer()
    }

    /// The caller lets go of a request. Its operation goes on.
    #[inline(always)]
    pub fn release(&self, request: Request) {
        match request.custody.get() {
            Custody::Lent if request.status() == Status::INPROGRESS => request.custody.set(Custody::Released),
            Custody::Lent => self.give_back(request),
            Custody::Foreign | Custody::Released | Custody::Free => {}
        }
    }
}

impl Drop for Requests {
    /// An unfinished request's datatype is not finished, since MPI layers have taken theirs down by now.
    fn drop(&mut self) {
        for block in self.blocks.take() {
            // SAFETY: the hook takes the bytes that `grow` gave to `init`, and nothing uses the block afterwards.
            unsafe {
                for request in self.requests_of(block) {
                    self.layout.cleanup.inspect(|cleanup| cleanup(request.as_pointer()));
                }
                alloc::dealloc(block.as_ptr(), self.layout.block());
            }
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_check_status(request: RequestPointer) -> Status {
    request.get().map_or_else(|status| status, Request::status)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_request_test(request: RequestPointer, info: Out<TagInfo>) -> Status {
    let Ok(request) = request.get() else { return Status::INVALID_PARAM };
    let status = request.status();
    if status != Status::INPROGRESS && request.kind.get() == Kind::TagReceive {
        info.write(request.info.get());
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: RequestPointer, length: Out<usize>) -> Status {
    let Ok(request) = request.get() else { return Status::INVALID_PARAM };
    let status = request.status();
    if status != Status::INPROGRESS {
        length.write(request.info.get().length);
    }
    status
}

/// Unlike `ucp_request_release`, it silences the callback.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_free(request: RequestPointer) {
    #[inline(always)]
    fn free(worker: &Locked<'_>, request: Request) {
        request.silence();
        worker.requests().release(request);
    }

    #[inline(never)]
    fn lock_and_free(request: RequestPointer) {
        void(|| request.get().map(|request| free(&request.worker().lock(), request)));
    }

    let valid = RequestPointer::of(request.0).and_then(|request| request.get().ok());
    match valid.and_then(|request| Some((request.worker().unshared()?, request))) {
        Some((worker, request)) => free(&worker, request),
        None => lock_and_free(request),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: RequestPointer) {
    void(|| request.get().map(|request| request.worker().lock().requests().release(request)));
}

/// UCP says of it that it always returns null.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: Option<&Worker>) -> *mut c_void {
    std::ptr::null_mut()
}

/// Only a receive that has not matched is cancelled. MPICH needs its callback to have run when this returns.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Option<&Worker>, request: RequestPointer) {
    void(|| {
        let (worker, request) = (worker.require("worker")?.lock(), request.get()?);
        worker.with(|state| {
            state.post_held(&worker);
            Ok(())
        })?;
        let is_open = request.status() == Status::INPROGRESS && request.kind.get() == Kind::TagReceive;
        let Some(handle) = request.handle.get().filter(|_| is_open) else { return Ok(()) };
        if worker.with(|state| Ok(state.cancel_receive(handle)))? {
            request.info.set(TagInfo { sender_tag: 0, length: 0 });
            worker.requests().complete(request, Status::CANCELED);
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: RequestPointer, attr: Option<Masked<RequestAttr>>) -> Status {
    status(|| {
        let (request, attr) = (request.get()?, attr.require("structure of attributes")?);
        if let Some(room) = attr.debug_string().get() {
            let size = attr.debug_string_size().require("UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE")?;
            let text = b"weftline".iter().take(size.saturating_sub(1)).chain(b"\0").take(size);
            // SAFETY: the caller's room has that size.
            text.enumerate().for_each(|(at, &byte)| unsafe { room.write_at(at, byte as c_char) });
        }
        attr.status().set(request.status());
        attr.mem_type().set(UCS_MEMORY_TYPE_HOST);
        Ok(())
    })
}
