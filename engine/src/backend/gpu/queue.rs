//! Safe owners of a device's stream, memory, kernels and graphs.
//!
//! Each owner keeps its queue alive, and waits for it before it releases anything.

use std::cell::Cell;
use std::ffi::{CString, c_int};
use std::ptr;
use std::rc::Rc;
use std::time::Duration;

use proofmark_protocol::{Device, Problem};

use super::api::{Api, CAPTURE_THREAD_LOCAL, ERROR_NOT_SUPPORTED, Handle, STREAM_NON_BLOCKING};
use super::overlap::Overlapped;
use crate::Result;
use crate::vendor::Vendor;

pub const MAX_ARGUMENTS: usize = 17;

pub struct Queue {
    pub api: Api,
    stream: Handle,
    overlapped: Option<Overlapped>,
    /// Whether anything was submitted since the last wait.
    busy: Cell<bool>,
    pub device: Device,
}

impl Queue {
    pub fn open(vendor: Vendor, ordinal: u16) -> Result<Rc<Self>> {
        let (api, count) = Api::open(vendor)?;
        if c_int::from(ordinal) >= count {
            return Err(Problem::absent(format!(
                "there is no device {ordinal}: this machine has {count}"
            )));
        }
        let device = api.select(ordinal.into())?;
        let overlapped = Overlapped::bind(api.library, &device)?;
        let mut stream = ptr::null_mut();
        // SAFETY: `stream` outlives the call.
        let status = unsafe { (api.call.create_stream)(&mut stream, STREAM_NON_BLOCKING) };
        api.check(status, "create a stream")?;
        Ok(Rc::new(Self { api, stream, overlapped, busy: Cell::new(false), device }))
    }

    pub fn can_overlap(&self) -> bool {
        self.overlapped.is_some()
    }

    pub fn wait(&self) -> Result<()> {
        if !self.busy.replace(false) {
            return Ok(());
        }
        // SAFETY: the stream lives as long as `self`.
        self.api.check(unsafe { (self.api.call.synchronize)(self.stream) }, "finish its work")
    }

    fn submitted(&self, status: c_int, action: &str) -> Result<()> {
        self.busy.set(true);
        self.api.check(status, action)
    }

    /// Warns of an error in a destructor, which has nobody to return it to.
    fn report(&self, outcome: Result<()>) {
        if let Err(problem) = outcome {
            eprintln!("warning: during teardown, {problem}");
        }
    }

    fn create(
        self: &Rc<Self>,
        action: &str,
        kind: Resource,
        create: impl FnOnce(*mut Handle) -> c_int,
    ) -> Result<Owned> {
        let mut handle = ptr::null_mut();
        self.api.check(create(&mut handle), action)?;
        Ok(Owned { queue: self.clone(), handle, kind })
    }

    pub fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Allocation> {
        let call = &self.api.call;
        // SAFETY: `create` passes a pointer to a handle.
        let allocate = |handle| unsafe { (call.allocate)(handle, bytes) };
        Ok(Allocation {
            owned: self.create(&format!("allocate {bytes} bytes"), Resource::Memory, allocate)?,
            bytes,
        })
    }

    pub fn staging(self: &Rc<Self>, bytes: usize) -> Result<Staging> {
        let call = &self.api.call;
        // SAFETY: `create` passes a pointer to a handle.
        let allocate = |handle| unsafe { (call.allocate_pinned)(handle, bytes, 0) };
        Ok(Staging {
            owned: self.create("allocate pinned memory", Resource::Pinned, allocate)?,
            bytes,
        })
    }

    pub fn event(self: &Rc<Self>) -> Result<Event> {
        let call = &self.api.call;
        // SAFETY: `create` passes a pointer to a handle.
        let create = |handle| unsafe { (call.create_event)(handle, 0) };
        self.create("create an event", Resource::Event, create).map(Event)
    }

    pub fn load(self: &Rc<Self>, code: &[u8], name: &str) -> Result<Function> {
        let call = &self.api.call;
        let mut handle = ptr::null_mut();
        // SAFETY: `code` is a whole code object, which the driver copies.
        let load = |module| unsafe { (call.load_module)(module, code.as_ptr().cast()) };
        let module = self.create(&format!("load the kernel {name}"), Resource::Module, load)?;
        let symbol = CString::new(name).expect("a kernel's name has no NUL");
        // SAFETY: the module is live, and `symbol` ends in NUL.
        let status = unsafe { (call.find_function)(&mut handle, module.handle, symbol.as_ptr()) };
        self.api.check(status, &format!("find the kernel {name}"))?;
        Ok(Function { module, handle })
    }

    /// Records what `record` launches. The capture is ended even if that fails.
    pub fn capture(self: &Rc<Self>, record: impl FnOnce() -> Result<()>) -> Result<Executable> {
        let call = &self.api.call;
        // SAFETY: the stream lives as long as `self`.
        match unsafe { (call.begin_capture)(self.stream, CAPTURE_THREAD_LOCAL) } {
            ERROR_NOT_SUPPORTED => {
                return Err(Problem::absent("this runtime cannot capture graphs: use --graph off"));
            }
            status => self.api.check(status, "begin a capture")?,
        }
        let recorded = record();
        // SAFETY: the stream is capturing, and `create` passes a pointer to a handle.
        let end = |graph| unsafe { (call.end_capture)(self.stream, graph) };
        let graph = self.create("end a capture", Resource::Graph, end);
        let graph = recorded.and(graph)?;
        // SAFETY: the graph is live, and `create` passes a pointer to a handle.
        let instantiate = |executable| unsafe { (call.instantiate)(executable, graph.handle, 0) };
        let executable = self.create("instantiate a graph", Resource::Executable, instantiate)?;
        Ok(Executable { executable, _graph: graph })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: every owner that could use the stream has waited for it and gone.
        self.report(
            self.api.check(
                unsafe { (self.api.call.destroy_stream)(self.stream) },
                "destroy its stream",
            ),
        );
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Resource {
    Memory,
    Pinned,
    Event,
    Module,
    Graph,
    Executable,
}

struct Owned {
    queue: Rc<Queue>,
    handle: Handle,
    kind: Resource,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let queue = &self.queue;
        let call = &self.queue.api.call;
        let release = match self.kind {
            Resource::Memory => call.free,
            Resource::Pinned => call.free_pinned,
            Resource::Event => call.destroy_event,
            Resource::Module => call.unload_module,
            Resource::Graph => call.destroy_graph,
            Resource::Executable => call.destroy_executable,
        };
        queue.report(queue.wait());
        // SAFETY: `release` is the handle's own destructor, and no work that uses it is pending.
        queue.report(queue.api.check(unsafe { release(self.handle) }, "release a resource"));
    }
}

pub struct Allocation {
    owned: Owned,
    pub bytes: usize,
}

impl Allocation {
    pub fn address(&self, offset: usize, length: usize) -> Handle {
        assert!(offset + length <= self.bytes, "a range lies within its allocation");
        self.owned.handle.wrapping_byte_add(offset)
    }
}

/// Pinned host memory, through which every copy goes.
pub struct Staging {
    owned: Owned,
    bytes: usize,
}

impl Staging {
    pub fn upload(&mut self, target: &Allocation, offset: usize, bytes: &[u8]) -> Result<()> {
        let Owned { queue, handle, .. } = &self.owned;
        for (index, chunk) in bytes.chunks(self.bytes).enumerate() {
            let address = target.address(offset + index * self.bytes, chunk.len());
            // The last copy may not have left the staging memory yet.
            queue.wait()?;
            // SAFETY: the staging memory is idle and holds a chunk, and `address` checked the
            // range.
            let status = unsafe {
                ptr::copy_nonoverlapping(chunk.as_ptr(), handle.cast(), chunk.len());
                (queue.api.call.upload)(address, *handle, chunk.len(), queue.stream)
            };
            queue.submitted(status, "copy to the device")?;
        }
        Ok(())
    }

    pub fn download(&mut self, source: &Allocation, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let Owned { queue, handle, .. } = &self.owned;
        for (index, chunk) in bytes.chunks_mut(self.bytes).enumerate() {
            let address = source.address(offset + index * self.bytes, chunk.len());
            // SAFETY: the staging memory holds a chunk, and `address` checked the range.
            let status =
                unsafe { (queue.api.call.download)(*handle, address, chunk.len(), queue.stream) };
            queue.submitted(status, "copy from the device").and_then(|()| queue.wait())?;
            // SAFETY: the copy has finished.
            unsafe { ptr::copy_nonoverlapping(handle.cast(), chunk.as_mut_ptr(), chunk.len()) };
        }
        Ok(())
    }
}

/// A point in the queue's work.
pub struct Event(Owned);

impl Event {
    pub fn record(&self) -> Result<()> {
        let Owned { queue, handle, .. } = &self.0;
        // SAFETY: the event and the stream are live.
        let status = unsafe { (queue.api.call.record_event)(*handle, queue.stream) };
        queue.submitted(status, "record an event")
    }

    /// Waits for the queue.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let Owned { queue, handle, .. } = &self.0;
        let mut ms = 0.0;
        // SAFETY: both events are live, and `ms` outlives the call.
        let read = |()| unsafe { (queue.api.call.elapsed)(&mut ms, earlier.0.handle, *handle) };
        queue.api.check(queue.wait().map(read)?, "time its work")?;
        Ok(Duration::from_secs_f32(ms.max(0.0) / 1e3))
    }
}

pub struct Function {
    module: Owned,
    handle: Handle,
}

impl Function {
    /// Each argument lies in the low bytes of its word.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and all that it reads and writes must lie within
    /// allocations that live until it, or any graph that captures it, has run.
    pub unsafe fn launch(
        &self,
        blocks: u32,
        threads: u32,
        overlap: bool,
        arguments: &mut [u64; MAX_ARGUMENTS],
    ) -> Result<()> {
        let queue = &self.module.queue;
        let mut pointers = arguments.each_mut().map(|word| ptr::from_mut(word).cast());
        let launch = queue.api.call.launch_kernel;
        let parameters = pointers.as_mut_ptr();
        if let Some(overlapped) = queue.overlapped.filter(|_| overlap) {
            // SAFETY: the caller vouches for the arguments.
            let status = unsafe {
                overlapped.launch(self.handle, blocks, threads, queue.stream, parameters)
            };
            return queue.submitted(status, "launch a kernel");
        }
        // SAFETY: the driver copies the arguments before it returns. The caller vouches for them.
        let status = unsafe {
            launch(
                self.handle,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                queue.stream,
                parameters,
                ptr::null_mut(),
            )
        };
        queue.submitted(status, "launch a kernel")
    }
}

pub struct Executable {
    executable: Owned,
    /// The graph is kept, since some HIP versions share the kernel arguments between the two.
    _graph: Owned,
}

impl Executable {
    pub fn launch(&self) -> Result<()> {
        let Owned { queue, handle, .. } = &self.executable;
        // SAFETY: the graph is live, and whoever launched its kernels vouched for their memory.
        queue.submitted(
            unsafe { (queue.api.call.launch_graph)(*handle, queue.stream) },
            "launch a graph",
        )
    }
}
