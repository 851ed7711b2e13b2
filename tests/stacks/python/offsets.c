/* Prints the offsets of hrrd.stacks.python.layout.Layout, as the compiler finds them in CPython's own headers. */
#define Py_BUILD_CORE 1
#include <stddef.h>
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_moduleobject.h>
#include <internal/pycore_runtime.h>
#define AT_LEAST(minor) (PY_MINOR_VERSION >= minor)
#if AT_LEAST(14)
#include <internal/pycore_interpframe_structs.h>
#elif AT_LEAST(11)
#include <internal/pycore_frame.h>
#endif
#define SHOW(name, type, field) printf(#name " %zu\n", offsetof(type, field))

int main(void) {
    SHOW(interpreters_head, _PyRuntimeState, interpreters.head);
    SHOW(interpreter_next, PyInterpreterState, next);
    SHOW(thread_next, PyThreadState, next);
    SHOW(thread_id, PyThreadState, thread_id);
    SHOW(object_type, PyObject, ob_type);
    SHOW(type_name, PyTypeObject, tp_name);
    SHOW(bytes_data, PyBytesObject, ob_sval);
    SHOW(string_length, PyASCIIObject, length);
    SHOW(string_state, PyASCIIObject, state);
    printf("ascii_data %zu\ncompact_data %zu\n", sizeof(PyASCIIObject), sizeof(PyCompactUnicodeObject));
    SHOW(code_filename, PyCodeObject, co_filename);
    SHOW(code_line_table, PyCodeObject, co_linetable);
    SHOW(code_first_line, PyCodeObject, co_firstlineno);
    SHOW(code_flags, PyCodeObject, co_flags);
    SHOW(code_constants, PyCodeObject, co_consts);
    SHOW(code_names, PyCodeObject, co_names);
    SHOW(object_size, PyVarObject, ob_size);
    SHOW(tuple_items, PyTupleObject, ob_item);
    SHOW(dict_keys, PyDictObject, ma_keys);
    SHOW(function_code, PyFunctionObject, func_code);
    SHOW(module_dict, PyModuleObject, md_dict);
    SHOW(type_dict, PyTypeObject, tp_dict);
#if AT_LEAST(11)
    SHOW(frame_globals, _PyInterpreterFrame, f_globals);
    SHOW(threads_head, PyInterpreterState, threads.head);
    SHOW(frame_previous, _PyInterpreterFrame, previous);
    SHOW(frame_owner, _PyInterpreterFrame, owner);
    SHOW(frame_locals, _PyInterpreterFrame, localsplus);
    SHOW(code_name, PyCodeObject, co_qualname);
    SHOW(code_bytecode, PyCodeObject, co_code_adaptive);
    SHOW(code_stack_size, PyCodeObject, co_stacksize);
    SHOW(code_local_count, PyCodeObject, co_nlocalsplus);
#else
    SHOW(threads_head, PyInterpreterState, tstate_head);
    SHOW(thread_frame, PyThreadState, frame);
    SHOW(frame_globals, PyFrameObject, f_globals);
    SHOW(frame_previous, PyFrameObject, f_back);
    SHOW(frame_code, PyFrameObject, f_code);
    SHOW(frame_instruction, PyFrameObject, f_lasti);
    SHOW(frame_locals, PyFrameObject, f_localsplus);
    SHOW(code_name, PyCodeObject, co_name);
    SHOW(code_bytecode, PyCodeObject, co_code);
#endif
#if AT_LEAST(13)
    SHOW(thread_frame, PyThreadState, current_frame);
    SHOW(frame_code, _PyInterpreterFrame, f_executable);
    SHOW(frame_instruction, _PyInterpreterFrame, instr_ptr);
#elif AT_LEAST(11)
    SHOW(thread_frame, PyThreadState, cframe);
    SHOW(cframe_frame, _PyCFrame, current_frame);
    SHOW(frame_code, _PyInterpreterFrame, f_code);
    SHOW(frame_instruction, _PyInterpreterFrame, prev_instr);
#endif
#if PY_MINOR_VERSION == 11
    SHOW(frame_is_entry, _PyInterpreterFrame, is_entry);
#endif
#if AT_LEAST(14) && defined(Py_GIL_DISABLED)
    SHOW(code_thread_copies, PyCodeObject, co_tlbc);
#endif
#if !AT_LEAST(14) && !defined(Py_GIL_DISABLED)
    SHOW(type_dict_offset, PyTypeObject, tp_dictoffset);
    SHOW(type_shared_keys, PyHeapTypeObject, ht_cached_keys);
#endif
}
