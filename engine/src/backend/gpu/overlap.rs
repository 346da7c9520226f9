//! CUDA's programmatic dependent launch, by which a kernel starts while the one before it ends.

use std::ffi::{c_int, c_uint};
use std::ptr;

use proofmark_protocol::Device;

use super::api::Handle;
use super::library::SharedLibrary;
use crate::Result;

const PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;

/// `CUlaunchAttribute`.
#[repr(C)]
struct Attribute {
    id: c_uint,
    value: [u64; 8],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Config {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: c_uint,
}

#[derive(Clone, Copy)]
pub struct Overlapped(
    unsafe extern "C" fn(*const Config, Handle, *mut Handle, *mut Handle) -> c_int,
);

impl Overlapped {
    /// Returns `None` where `await_previous` compiles to nothing.
    pub fn bind(library: SharedLibrary, device: &Device) -> Result<Option<Self>> {
        let version = device.architecture.strip_prefix("sm_").and_then(|it| it.parse::<u32>().ok());
        // SAFETY: the signature is the header's.
        let bind = || unsafe { library.function("cuLaunchKernelEx").map(Self) };
        (version >= Some(90)).then(bind).transpose()
    }

    /// # Safety
    /// The rules of any launch apply, and the kernel must call `await_previous` as
    /// `primitives.hip` says.
    pub unsafe fn launch(
        self,
        function: Handle,
        blocks: u32,
        threads: u32,
        stream: Handle,
        parameters: *mut Handle,
    ) -> c_int {
        let attribute =
            Attribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = Config {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes: 0,
            stream,
            attributes: &attribute,
            attribute_count: 1,
        };
        // SAFETY: the driver copies the configuration and the arguments before it returns.
        unsafe { self.0(&config, function, parameters, ptr::null_mut()) }
    }
}
