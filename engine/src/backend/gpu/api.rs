//! The HIP and CUDA driver calls that the engine makes. All but device selection have one shape.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::ErrorKind;
use std::ptr;

use proofmark_protocol::{Device, Problem, Site};

use super::library::{SharedLibrary, function_table};
use crate::Result;
use crate::vendor::Vendor;

/// A stream, module, function or graph; or an address on the device.
pub type Handle = *mut c_void;

function_table!(#[cfg(feature = "hip-sys")] Functions {
    init: hipInit | cuInit(c_uint);
    device_count: hipGetDeviceCount | cuDeviceGetCount(*mut c_int);
    allocate: hipMalloc | cuMemAlloc_v2(*mut Handle, usize);
    free: hipFree | cuMemFree_v2(Handle);
    allocate_pinned: hipHostMalloc | cuMemHostAlloc(*mut Handle, usize, c_uint);
    free_pinned: hipHostFree | cuMemFreeHost(Handle);
    upload: hipMemcpyHtoDAsync | cuMemcpyHtoDAsync_v2(Handle, Handle, usize, Handle);
    download: hipMemcpyDtoHAsync | cuMemcpyDtoHAsync_v2(Handle, Handle, usize, Handle);
    create_stream: hipStreamCreateWithFlags | cuStreamCreate(*mut Handle, c_uint);
    synchronize: hipStreamSynchronize | cuStreamSynchronize(Handle);
    destroy_stream: hipStreamDestroy | cuStreamDestroy_v2(Handle);
    load_module: hipModuleLoadData | cuModuleLoadData(*mut Handle, *const c_void);
    find_function: hipModuleGetFunction | cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    unload_module: hipModuleUnload | cuModuleUnload(Handle);
    launch_kernel: hipModuleLaunchKernel | cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle, *mut Handle
    );
    create_event: hipEventCreateWithFlags | cuEventCreate(*mut Handle, c_uint);
    record_event: hipEventRecord | cuEventRecord(Handle, Handle);
    elapsed: hipEventElapsedTime | cuEventElapsedTime(*mut f32, Handle, Handle);
    destroy_event: hipEventDestroy | cuEventDestroy_v2(Handle);
    begin_capture: hipStreamBeginCapture | cuStreamBeginCapture_v2(Handle, c_uint);
    end_capture: hipStreamEndCapture | cuStreamEndCapture(Handle, *mut Handle);
    instantiate: hipGraphInstantiateWithFlags | cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    launch_graph: hipGraphLaunch | cuGraphLaunch(Handle, Handle);
    destroy_graph: hipGraphDestroy | cuGraphDestroy(Handle);
    destroy_executable: hipGraphExecDestroy | cuGraphExecDestroy(Handle);
});

/// These have the same values in both APIs.
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_THREAD_LOCAL: c_uint = 1;
pub const ERROR_NOT_SUPPORTED: c_int = 801;
/// A stub library in place of the driver, no device, and no valid one.
const ERRORS_WITHOUT_DEVICE: [c_int; 3] = [34, 100, 101];

/// The size of `hipDeviceProp_tR0600`, and where `integrated` and `gcnArchName` lie in it. `name` is first.
const HIP_PROPERTIES_BYTES: usize = 1472;
const HIP_INTEGRATED_OFFSET: usize = 396;
const HIP_ARCHITECTURE_OFFSET: usize = 1160;
/// Every HIP program opens this, and finds no device if it may not.
const HIP_DRIVER: &str = "/dev/kfd";
const CUDA_LIMIT_STACK_SIZE: c_int = 0;
const CUDA_MULTIPROCESSOR_COUNT: c_int = 16;
const CUDA_INTEGRATED: c_int = 18;
const CUDA_COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];

type Select = unsafe extern "C" fn(c_int) -> c_int;
type Describe = unsafe extern "C" fn(*mut u64, c_int) -> c_int;

pub struct Api {
    pub vendor: Vendor,
    pub call: Functions,
    pub library: SharedLibrary,
}

impl Api {
    /// Also returns the number of devices. It fails as absent if there is no library or no device.
    pub fn open(vendor: Vendor) -> Result<(Self, c_int)> {
        let (library, call) = match vendor {
            #[cfg(feature = "hip-sys")]
            Vendor::Hip => (SharedLibrary::linked(), Functions::linked()),
            _ => {
                let (stem, versions) =
                    vendor.choose(("libamdhip64", &[".7", ".6"][..]), ("libcuda", &[".1"]));
                let library = SharedLibrary::open(vendor, stem, versions)?;
                (library, Functions::bind(vendor, library)?)
            }
        };
        let api = Self { vendor, call, library };
        if vendor == Vendor::Hip && !cfg!(feature = "hip-sys") {
            // An old library is reported as such, even on a machine with no device.
            api.hip_device_calls()?;
        }
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        let status = unsafe {
            match (api.call.init)(0) {
                0 => (api.call.device_count)(&mut count),
                status => status,
            }
        };
        let driver = || File::options().read(true).write(true).open(HIP_DRIVER);
        if vendor == Vendor::Hip
            && count == 0
            && driver().is_err_and(|why| why.kind() == ErrorKind::PermissionDenied)
        {
            return Err(Problem::absent(format!(
                "this user may not open {HIP_DRIVER}: join the group that owns it, which is \
                 usually `render`, and log in again"
            )));
        }
        if ERRORS_WITHOUT_DEVICE.contains(&status) || (status, count) == (0, 0) {
            return Err(Problem::absent(format!(
                "{} finds no device on this machine",
                vendor.choose("HIP", "CUDA")
            )));
        }
        api.check(status, "start").map(|()| (api, count))
    }

    /// Returns the version of the runtime, and its file.
    pub fn version(&self) -> Result<String> {
        let name = self.vendor.choose("hipRuntimeGetVersion", "cuDriverGetVersion");
        let mut number = 0;
        // SAFETY: the signature is that of both headers, and `number` outlives the call.
        let status = unsafe {
            self.library.function::<unsafe extern "C" fn(*mut c_int) -> c_int>(name)?(&mut number)
        };
        self.check(status, "give its version")?;
        Ok(format!("{number} ({})", self.library.file_of(name)?.display()))
    }

    /// Returns how many bytes of the selected device are free.
    pub fn free_bytes(&self) -> Result<usize> {
        type Ask = unsafe extern "C" fn(*mut usize, *mut usize) -> c_int;
        let name = self.vendor.choose("hipMemGetInfo", "cuMemGetInfo_v2");
        let [mut free, mut total] = [0; 2];
        // SAFETY: the signature is that of both headers, and both numbers outlive the call.
        let status = unsafe { self.library.function::<Ask>(name)?(&mut free, &mut total) };
        self.check(status, "give its free memory").map(|()| free)
    }

    fn hip_device_calls(&self) -> Result<(Select, Describe)> {
        // SAFETY: the signatures are the header's.
        unsafe {
            Ok((
                self.library.function("hipSetDevice")?,
                self.library.function("hipGetDevicePropertiesR0600")?,
            ))
        }
    }

    pub fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let vendor = self.vendor.choose("HIP", "CUDA");
        let name = self.error_name(status).unwrap_or_default();
        Err(Problem::failed(format!("{vendor} could not {action}: error {status} {name}")))
    }

    fn error_name(&self, status: c_int) -> Option<String> {
        type Hip = unsafe extern "C" fn(c_int) -> *const c_char;
        type Cuda = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        let mut name = ptr::null();
        // SAFETY: the signatures are the headers', and the result is null or a static string.
        unsafe {
            match self.vendor {
                Vendor::Hip => name = self.library.function::<Hip>("hipGetErrorName").ok()?(status),
                Vendor::Cuda => {
                    _ = self.library.function::<Cuda>("cuGetErrorName").ok()?(status, &mut name)
                }
            }
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    /// Makes the device this thread's, and describes it.
    pub fn select(&self, ordinal: c_int) -> Result<Device> {
        let (name, architecture) = match self.vendor {
            Vendor::Hip => self.select_hip(ordinal)?,
            Vendor::Cuda => self.select_cuda(ordinal)?,
        };
        let is_stand_in = ["simulated", "interpreted"].iter().any(|word| name.starts_with(word));
        let site = if is_stand_in { Site::Simulated } else { Site::Physical };
        Ok(Device { site, name, architecture })
    }

    fn hip_properties(&self, ordinal: c_int) -> Result<Vec<u8>> {
        let mut properties = [0u64; HIP_PROPERTIES_BYTES / 8];
        let describe = self.hip_device_calls()?.1;
        // SAFETY: `properties` has the struct's size.
        let status = unsafe { describe(properties.as_mut_ptr(), ordinal) };
        self.check(status, "describe the device").map(|()| bytemuck::cast_slice(&properties).into())
    }

    pub fn is_integrated(&self, ordinal: c_int) -> Result<bool> {
        Ok(match self.vendor {
            Vendor::Hip => self.hip_properties(ordinal)?[HIP_INTEGRATED_OFFSET] != 0,
            Vendor::Cuda => self.cuda_attribute(ordinal, CUDA_INTEGRATED)? != 0,
        })
    }

    fn select_hip(&self, ordinal: c_int) -> Result<(String, String)> {
        // SAFETY: the call takes no pointer.
        self.check(unsafe { self.hip_device_calls()?.0(ordinal) }, "select the device")?;
        let bytes = &self.hip_properties(ordinal)?;
        // The architecture may have features after it, as in `gfx90a:xnack-`.
        let target = text(&bytes[HIP_ARCHITECTURE_OFFSET..]);
        Ok((text(bytes), target.split(':').next().unwrap_or_default().into()))
    }

    pub fn cuda_processors(&self, ordinal: c_int) -> Result<usize> {
        self.cuda_attribute(ordinal, CUDA_MULTIPROCESSOR_COUNT).map(|count| count as usize)
    }

    fn cuda_device(&self, ordinal: c_int) -> Result<c_int> {
        type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
        let mut device = 0;
        // SAFETY: the signature is the header's, and `device` outlives the call.
        let status = unsafe { self.library.function::<Get>("cuDeviceGet")?(&mut device, ordinal) };
        self.check(status, "select the device").map(|()| device)
    }

    fn cuda_attribute(&self, ordinal: c_int, attribute: c_int) -> Result<c_int> {
        type Attribute = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
        let device = self.cuda_device(ordinal)?;
        let mut value = 0;
        // SAFETY: the signature is the header's, and `value` outlives the call.
        let status = unsafe {
            self.library.function::<Attribute>("cuDeviceGetAttribute")?(
                &mut value, attribute, device,
            )
        };
        self.check(status, "describe the device").map(|()| value)
    }

    fn select_cuda(&self, ordinal: c_int) -> Result<(String, String)> {
        type Retain = unsafe extern "C" fn(*mut Handle, c_int) -> c_int;
        type Enter = unsafe extern "C" fn(Handle) -> c_int;
        type Limit = unsafe extern "C" fn(c_int, usize) -> c_int;
        type Name = unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int;
        let device = self.cuda_device(ordinal)?;
        let mut context = ptr::null_mut();
        let mut name = [0; 256];
        let library = self.library;
        let check = |status| self.check(status, "select the device");
        // SAFETY: the signatures are the header's, and every pointer is to a local of that size.
        // The primary context is kept until the process ends.
        unsafe {
            check(library.function::<Retain>("cuDevicePrimaryCtxRetain")?(&mut context, device))?;
            check(library.function::<Enter>("cuCtxSetCurrent")?(context))?;
            // By default 1 KiB is set aside for every thread that the device can hold. A kernel
            // that does need a stack makes the driver raise this again.
            check(library.function::<Limit>("cuCtxSetLimit")?(CUDA_LIMIT_STACK_SIZE, 0))?;
            check(library.function::<Name>("cuDeviceGetName")?(name.as_mut_ptr(), 256, device))?;
        }
        let [major, minor] = CUDA_COMPUTE_CAPABILITY.map(|part| self.cuda_attribute(ordinal, part));
        Ok((text(&name), format!("sm_{}{}", major?, minor?)))
    }
}

/// Returns the text up to the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
