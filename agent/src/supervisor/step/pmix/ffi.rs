//! The part of libpmix's server interface that we use. It is the same in versions 3 to 6.

use anyhow::{Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr::null_mut,
};

pub const SUCCESS: c_int = 0;
pub const NOT_SUPPORTED: c_int = -47;
/// From a callback that has done its work at once, and so will not call back.
pub const OPERATION_SUCCEEDED: c_int = -157;
pub const EVERY_RANK: u32 = u32::MAX - 1;

#[repr(C)]
pub struct Proc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// A key with its value. What a value points to is never freed, since the process serves one step.
#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    short: u16,
    number: u32,
    text: *const c_char,
    array: *const Array,
    size_of_largest: [usize; 3],
}

#[repr(C)]
struct Array {
    kind: u16,
    length: usize,
    items: *const Info,
}

pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at < N - 1).unwrap_or(0))
}

impl Info {
    fn new(key: &str, kind: u16, data: Data) -> Self {
        Self { key: padded(key), flags: 0, value: Value { kind, data } }
    }

    pub fn flag(key: &str) -> Self {
        Self::new(key, 1, Data { flag: true })
    }

    pub fn text(key: &str, text: &str) -> Self {
        Self::new(key, 3, Data { text: CString::new(text).unwrap_or_default().into_raw() })
    }

    pub fn short(key: &str, short: u16) -> Self {
        Self::new(key, 13, Data { short })
    }

    pub fn number(key: &str, number: u32) -> Self {
        Self::new(key, 14, Data { number })
    }

    pub fn rank(key: &str, number: u32) -> Self {
        Self::new(key, 40, Data { number })
    }

    pub fn array(key: &str, items: Vec<Self>) -> Self {
        let array = Array { kind: 24, length: items.len(), items: items.leak().as_ptr() };
        Self::new(key, 39, Data { array: Box::leak(array.into()) })
    }
}

type Any = *mut c_void;
pub type Done = Option<unsafe extern "C" fn(c_int, Any)>;
pub type Release = unsafe extern "C" fn(Any);
pub type Fenced = Option<unsafe extern "C" fn(c_int, *const u8, usize, Any, Release, Any)>;

/// Our callbacks. The library refuses the calls whose places are empty, such as MPI_Comm_spawn.
#[repr(C)]
pub struct Module {
    pub connected: extern "C" fn(&Proc, Any, Done, Any) -> c_int,
    pub finalized: extern "C" fn(&Proc, Any, Done, Any) -> c_int,
    pub abort: extern "C" fn(&Proc, Any, c_int, Any, Any, usize, Done, Any) -> c_int,
    pub fence: unsafe extern "C" fn(
        *const Proc,
        usize,
        Any,
        usize,
        *const u8,
        usize,
        Fenced,
        Any,
    ) -> c_int,
    /// With room for what later versions add.
    pub others: [usize; 96],
}

pub struct Pmix(&'static Library);

fn check(call: &str, status: c_int) -> Result<()> {
    ensure!([SUCCESS, OPERATION_SUCCEEDED].contains(&status), "{call} failed with {status}");
    Ok(())
}

impl Pmix {
    pub fn load(path: &str) -> Result<Self> {
        // SAFETY: libpmix does nothing harmful on loading. Its plugins need its symbols to be global.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }?;
        Ok(Self(Box::leak(library.into())))
    }

    pub fn init(&self, module: &'static Module, info: &[Info]) -> Result<()> {
        type Call = unsafe extern "C" fn(&Module, *const Info, usize) -> c_int;
        // SAFETY: the type is that of pmix_server.h, and the array has this length.
        let status =
            unsafe { self.0.get::<Call>(b"PMIx_server_init")?(module, info.as_ptr(), info.len()) };
        check("PMIx_server_init", status)
    }

    pub fn register_world(&self, any: &Proc, local_tasks: usize, info: &[Info]) -> Result<()> {
        type Call = unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Done, Any) -> c_int;
        let (name, tasks) = (any.namespace.as_ptr(), local_tasks as c_int);
        // SAFETY: as above. With no callback, it returns only when it has finished with the arguments.
        let status = unsafe {
            let call = self.0.get::<Call>(b"PMIx_server_register_nspace")?;
            call(name, tasks, info.as_ptr(), info.len(), None, null_mut())
        };
        check("PMIx_server_register_nspace", status)
    }

    /// Returns the task's variables, as `NAME=VALUE`.
    pub fn register_task(&self, task: &Proc) -> Result<Vec<Vec<u8>>> {
        type Register = unsafe extern "C" fn(&Proc, u32, u32, Any, Done, Any) -> c_int;
        type SetUp = unsafe extern "C" fn(&Proc, &mut *mut *const c_char) -> c_int;
        let (uid, gid) = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
        let mut list = null_mut();
        // SAFETY: as above. The list that it makes is of texts, and ends with a null pointer.
        unsafe {
            let register = self.0.get::<Register>(b"PMIx_server_register_client")?;
            check(
                "PMIx_server_register_client",
                register(task, uid, gid, null_mut(), None, null_mut()),
            )?;
            let set_up = self.0.get::<SetUp>(b"PMIx_server_setup_fork")?;
            check("PMIx_server_setup_fork", set_up(task, &mut list))?;
            ensure!(!list.is_null(), "PMIx_server_setup_fork gave no variables");
            let items = (0..).map(|at| *list.add(at)).take_while(|item| !item.is_null());
            Ok(items.map(|item| CStr::from_ptr(item).to_bytes().to_vec()).collect())
        }
    }
}
