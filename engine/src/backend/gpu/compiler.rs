//! Compiles kernels at run time, with hiprtc or NVRTC, and caches the code by hash.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr;

use proofmark_protocol::{Digest, Problem, hub};

use super::api::{Handle, text};
use super::kernel::Kernel;
use super::library::{SharedLibrary, function_table};
use crate::vendor::Vendor;
use crate::{Result, files};

type Strings = *const *const c_char;

/// It makes a compile five times quicker, and is new in ROCm 6.3.
const NO_HEADER: &str = "--hiprtc-no-builtin-header";

function_table!(#[cfg(false)] Functions {
    version: hiprtcVersion | nvrtcVersion(*mut c_int, *mut c_int);
    create: hiprtcCreateProgram | nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings);
    compile: hiprtcCompileProgram | nvrtcCompileProgram(Handle, c_int, Strings);
    log_size: hiprtcGetProgramLogSize | nvrtcGetProgramLogSize(Handle, *mut usize);
    log: hiprtcGetProgramLog | nvrtcGetProgramLog(Handle, *mut u8);
    code_size: hiprtcGetCodeSize | nvrtcGetCUBINSize(Handle, *mut usize);
    code: hiprtcGetCode | nvrtcGetCUBIN(Handle, *mut u8);
    destroy: hiprtcDestroyProgram | nvrtcDestroyProgram(*mut Handle);
});

pub struct Compiler {
    pub vendor: Vendor,
    /// Its version and its files. hiprtc says 9.0 in every ROCm, so only the files tell two apart.
    pub version: String,
    call: Functions,
    options: Vec<CString>,
    /// Everything besides the source that decides the code.
    identity: String,
}

pub struct Compiled {
    pub code: Vec<u8>,
    pub log: String,
}

impl Compiler {
    pub fn open(architecture: &str) -> Result<Self> {
        let vendor = Vendor::of(architecture)?;
        // Only this form of the target lets a kernel declare more than 48 KiB of shared memory.
        let architecture = if architecture == "sm_90" { "sm_90a" } else { architecture };
        let mut files = Vec::new();
        let (library, options) = match vendor {
            Vendor::Hip => {
                let library = SharedLibrary::open(vendor, "libhiprtc", &[".7", ".6"])?;
                let file = library.file_of("hiprtcVersion")?;
                if predates_rocm_6_3(&file) {
                    return Err(too_old(file.display()));
                }
                let comgr = SharedLibrary::open(vendor, "libamd_comgr", &[".3", ".2"])?;
                files.push(comgr.file_of("amd_comgr_get_isa_count")?);
                require_known(comgr, architecture)?;
                (library, format!("--offload-arch={architecture} -O3 -std=c++17 {NO_HEADER}"))
            }
            Vendor::Cuda => (
                SharedLibrary::open(vendor, "libnvrtc", &[".13", ".12"])?,
                format!(
                    "--gpu-architecture={architecture} -std=c++17 -default-device -w --ptxas-options=-v"
                ),
            ),
        };
        let call = Functions::bind(vendor, library)?;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: both outlive the call.
        unsafe { (call.version)(&mut major, &mut minor) };
        files.insert(0, library.file_of(vendor.choose("hiprtcVersion", "nvrtcVersion"))?);
        let names = Vec::from_iter(files.iter().map(|file| file.display().to_string()));
        let version = format!("{major}.{minor} ({})", names.join(", "));
        // A patched build may keep its file's name.
        let stamps = files.iter().filter_map(|file| file.metadata().ok());
        let stamps = Vec::from_iter(stamps.map(|it| (it.size(), it.mtime())));
        let identity = format!("{version} {stamps:?} {options}");
        let options = options.split(' ').filter_map(|option| CString::new(option).ok()).collect();
        Ok(Self { vendor, version, call, options, identity })
    }

    /// NVIDIA's kernels then use nothing that sm_80 lacks.
    pub fn make_portable(&mut self) {
        self.options.push(c"-DPORTABLE".into());
        self.identity += " -DPORTABLE";
    }

    pub fn cached(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let key = Digest::of(format!("{}\n{}", self.identity, kernel.source()));
        let path = hub::user_cache().map(|cache| cache.join(format!("proofmark/kernels/{key}")));
        // A file starts with the digest of the code, since a driver may crash on damaged code.
        if let Some(Ok(stored)) = path.as_ref().map(std::fs::read)
            && let Some((digest, code)) = stored.split_at_checked(64)
            && digest == Digest::of(code).to_string().as_bytes()
        {
            return Ok(code.to_vec());
        }
        let code = self.compile(kernel)?.code;
        let stored = [Digest::of(&code).to_string().as_bytes(), &code].concat();
        if let Some(Err(why)) =
            path.map(|path| files::write_whole(&path, |file| file.write_all(&stored)))
        {
            eprintln!("warning: cannot cache the kernel {kernel}: {why}");
        }
        Ok(code)
    }

    pub fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let source = CString::new(kernel.source()).expect("kernel source has no NUL");
        let options: Vec<_> = self.options.iter().map(|option| option.as_ptr()).collect();
        let call = &self.call;
        let mut program = ptr::null_mut();
        // SAFETY: every string ends in NUL and outlives the program, which is destroyed last. Each
        // buffer has the size that the library has just asked for.
        let (status, log, code) = unsafe {
            let name = c"kernel.hip".as_ptr();
            let mut status =
                (call.create)(&mut program, source.as_ptr(), name, 0, ptr::null(), ptr::null());
            if status == 0 {
                status = (call.compile)(program, options.len() as c_int, options.as_ptr());
            }
            let [log, code] =
                [(call.log_size, call.log), (call.code_size, call.code)].map(|(size, read)| {
                    let mut length = 0;
                    size(program, &mut length);
                    let mut bytes = vec![0; length];
                    if length > 0 && read(program, bytes.as_mut_ptr()) != 0 {
                        bytes.clear();
                    }
                    bytes
                });
            (call.destroy)(&mut program);
            (status, text(&log), code)
        };
        if status != 0 && log.contains(NO_HEADER) {
            return Err(too_old(&self.version));
        }
        if status != 0 || code.is_empty() {
            return Err(Problem::failed(format!(
                "the kernel {kernel} does not compile (error {status}):\n{log}"
            )));
        }
        Ok(Compiled { code, log })
    }
}

/// An older hiprtc may end the process at its first compile, and only its file's name gives its release.
fn predates_rocm_6_3(hiprtc: &Path) -> bool {
    let name = hiprtc.file_name().unwrap_or_default().to_string_lossy();
    (0..3).any(|minor| name.starts_with(&format!("libhiprtc.so.6.{minor}.")))
}

fn too_old(hiprtc: impl Display) -> Problem {
    Problem::absent(format!("hiprtc {hiprtc} is too old: install ROCm 6.3 or later"))
}

/// hiprtc crashes on an architecture that it does not know, so its code object manager is asked.
fn require_known(comgr: SharedLibrary, architecture: &str) -> Result<()> {
    type Count = unsafe extern "C" fn(*mut usize) -> c_int;
    type Name = unsafe extern "C" fn(usize, *mut *const c_char) -> c_int;
    let mut count = 0;
    let mut name = ptr::null();
    let wanted = format!("--{architecture}");
    // SAFETY: the signatures are those of `amd_comgr.h`, and a name is a static string.
    let known = unsafe {
        comgr.function::<Count>("amd_comgr_get_isa_count")?(&mut count);
        let isa_name: Name = comgr.function("amd_comgr_get_isa_name")?;
        (0..count).any(|index| {
            isa_name(index, &mut name) == 0
                && CStr::from_ptr(name).to_string_lossy().ends_with(&wanted)
        })
    };
    let why = format!(
        "the installed hiprtc does not know the architecture {architecture}: install a newer ROCm"
    );
    if known { Ok(()) } else { Err(Problem::absent(why)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hiprtc_that_is_named_for_a_rocm_before_6_3_is_refused() {
        let is_old =
            |end| predates_rocm_6_3(Path::new(&format!("/opt/rocm/lib/libhiprtc.so{end}")));
        assert!([".6.0.32831-577c12a", ".6.1.40091-7115f2e", ".6.2.60204"].into_iter().all(is_old));
        assert!(![".6.3.42134-9a63ab0", ".6.10.1", ".7.0.70000", ".6", ""].into_iter().any(is_old));
    }
}
