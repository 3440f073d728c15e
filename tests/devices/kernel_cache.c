/* An OpenCL loader layer that builds each kernel only once it is used, and keeps it in the folder GPU_RUN_KERNELS.
 *
 * Building takes far longer than running a tiny model. The GPU plugin builds many kernels that it never runs, and joins
 * them into programs that differ from model to model, though models share most kernels. So this layer takes programs
 * apart, and gives the plugin a stand-in for each kernel. It knows only the calls that the plugin makes.
 */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_ext.h>
#include <CL/cl_layer.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const cl_icd_dispatch *runtime; /* the functions beneath this layer */
static cl_icd_dispatch layer;

/* The plugin begins each kernel with these. What comes before the first is common to all. */
static const char kernel_mark[] = "\n// Kernel template:", name_mark[] = "\n// Kernel name: ";
/* Names hold a hash of the node, which would set apart kernels that are the same. */
static const char plain_name[] = "the_kernel";

/* One kernel's share of a program that is itself never built. Like programs in gpu_layer.c, these are never freed. */
struct part { cl_program whole, built; char *name, *text, *options; struct part *next; };
struct stand_in { const void *tag; struct part *part; cl_kernel kernel; };

static struct part *parts;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static clSetKernelArgMemPointerINTEL_fn runtime_set_pointer;

/* FNV-1a */
static uint64_t hashed(uint64_t hash, const char *text) {
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return hash;
}

static cl_program load(const char *path, cl_context context, cl_device_id device, const char *options) {
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    fseek(file, 0, SEEK_END);
    size_t length = ftell(file);
    rewind(file);
    unsigned char *binary = malloc(length);
    cl_program program = NULL;
    if (binary && fread(binary, 1, length, file) == length)
        program = runtime->clCreateProgramWithBinary(context, 1, &device, &length, (const unsigned char **)&binary, NULL, NULL);
    free(binary);
    fclose(file);
    return program && !runtime->clBuildProgram(program, 1, &device, options, NULL, NULL) ? program : NULL;
}

/* The file appears whole or not at all, as several processes may share the folder. */
static void save(const char *path, cl_program program) {
    size_t length;
    char draft[strlen(path) + 8];
    if (runtime->clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof length, &length, NULL)) return;
    unsigned char *binary = malloc(length);
    if (binary && !runtime->clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) {
        sprintf(draft, "%s.XXXXXX", path);
        int file = mkstemp(draft);
        if (file >= 0) {
            int whole = write(file, binary, length) == (ssize_t)length;
            if (close(file) || !whole || rename(draft, path)) unlink(draft);
        }
    }
    free(binary);
}

static cl_program build(const struct part *part) {
    cl_context context;
    cl_device_id device;
    char *path, log[4000] = "";
    unsigned long long hash = hashed(hashed(0xcbf29ce484222325, part->options), part->text);
    if (runtime->clGetProgramInfo(part->whole, CL_PROGRAM_CONTEXT, sizeof context, &context, NULL) ||
        runtime->clGetContextInfo(context, CL_CONTEXT_DEVICES, sizeof device, &device, NULL) ||
        asprintf(&path, "%s/%016llx", getenv("GPU_RUN_KERNELS"), hash) < 0)
        abort();
    cl_program program = load(path, context, device, part->options);
    if (!program) {
        program = runtime->clCreateProgramWithSource(context, 1, (const char **)&part->text, NULL, NULL);
        if (runtime->clBuildProgram(program, 1, &device, part->options, NULL, NULL)) {
            runtime->clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL);
            fprintf(stderr, "%s\ngpu-run: %s did not build; GPU_RUN_EAGER=1 shows more\n", log, part->name);
            abort();
        }
        save(path, program);
    }
    free(path);
    return program;
}

static struct stand_in *as_stand_in(cl_kernel kernel) {
    return kernel && ((struct stand_in *)kernel)->tag == &parts ? (struct stand_in *)kernel : NULL;
}

static cl_kernel new_stand_in(struct part *part, cl_int *status) {
    struct stand_in *made = malloc(sizeof *made);
    if (made) *made = (struct stand_in){&parts, part, NULL};
    if (status) *status = made ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY;
    return (cl_kernel)made;
}

static cl_kernel real(cl_kernel kernel) {
    struct stand_in *self = as_stand_in(kernel);
    if (!self) return kernel;
    pthread_mutex_lock(&lock);
    if (!self->part->built) self->part->built = build(self->part);
    if (!self->kernel) self->kernel = runtime->clCreateKernel(self->part->built, plain_name, NULL);
    pthread_mutex_unlock(&lock);
    return self->kernel;
}

/* The common text, and then the kernel's own with `plain_name` for `name`. */
static char *part_text(const char *common, size_t common_length, const char *start, const char *end, const char *name) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    fwrite(common, 1, common_length, out);
    for (const char *at; (at = memmem(start, end - start, name, strlen(name))); start = at + strlen(name)) {
        fwrite(start, 1, at - start, out);
        fputs(plain_name, out);
    }
    fwrite(start, 1, end - start, out);
    fclose(out);
    return text;
}

/* Whether the program has kernels of the plugin's. */
static int take_apart(cl_program whole, const char *source, const char *options) {
    const char *first = strstr(source, kernel_mark);
    for (const char *start = first, *next; start; start = next) {
        next = strstr(start + 1, kernel_mark);
        const char *named = strstr(start, name_mark);
        struct part *part = malloc(sizeof *part);
        if (!named || !part) abort();
        named += strlen(name_mark);
        char *name = strndup(named, strcspn(named, " \n"));
        char *text = part_text(source, first - source, start, next ? next : start + strlen(start), name);
        pthread_mutex_lock(&lock);
        *part = (struct part){whole, NULL, name, text, strdup(options), parts};
        parts = part;
        pthread_mutex_unlock(&lock);
    }
    return first != NULL;
}

static cl_int build_program(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                            void(CL_CALLBACK *notify)(cl_program, void *), void *user_data) {
    size_t length = 0;
    runtime->clGetProgramInfo(program, CL_PROGRAM_SOURCE, 0, NULL, &length);
    char *source = calloc(length + 1, 1);
    int done = source && !notify && !runtime->clGetProgramInfo(program, CL_PROGRAM_SOURCE, length, source, NULL) &&
               take_apart(program, source, options ? options : "");
    free(source);
    return done ? CL_SUCCESS : runtime->clBuildProgram(program, count, devices, options, notify, user_data);
}

static struct part *next_part(struct part *after, cl_program whole) {
    pthread_mutex_lock(&lock);
    struct part *part = after ? after->next : parts;
    pthread_mutex_unlock(&lock);
    while (part && part->whole != whole) part = part->next;
    return part;
}

static cl_int create_kernels(cl_program program, cl_uint room, cl_kernel *out, cl_uint *count_out) {
    cl_uint count = 0;
    for (struct part *part = NULL; (part = next_part(part, program)); count++)
        if (out && count < room) out[count] = new_stand_in(part, NULL);
    if (!count) return runtime->clCreateKernelsInProgram(program, room, out, count_out);
    if (count_out) *count_out = count;
    return out && count > room ? CL_INVALID_VALUE : CL_SUCCESS;
}

static cl_kernel create_kernel(cl_program program, const char *name, cl_int *status) {
    for (struct part *part = NULL; (part = next_part(part, program));)
        if (!strcmp(part->name, name)) return new_stand_in(part, status);
    return runtime->clCreateKernel(program, name, status);
}

static cl_kernel clone_kernel(cl_kernel kernel, cl_int *status) {
    struct stand_in *self = as_stand_in(kernel);
    if (!self) return runtime->clCloneKernel(kernel, status);
    cl_kernel clone = new_stand_in(self->part, status);
    if (clone && self->kernel) as_stand_in(clone)->kernel = runtime->clCloneKernel(self->kernel, status);
    return clone;
}

static cl_int answer(const void *data, size_t length, size_t room, void *out, size_t *length_out) {
    if (out && room < length) return CL_INVALID_VALUE;
    if (out) memcpy(out, data, length);
    if (length_out) *length_out = length;
    return CL_SUCCESS;
}

static cl_int get_kernel_info(cl_kernel kernel, cl_kernel_info name, size_t room, void *out, size_t *length_out) {
    struct stand_in *self = as_stand_in(kernel);
    if (self && name == CL_KERNEL_FUNCTION_NAME) return answer(self->part->name, strlen(self->part->name) + 1, room, out, length_out);
    if (self && name == CL_KERNEL_PROGRAM) return answer(&self->part->whole, sizeof(cl_program), room, out, length_out);
    if (self && name == CL_KERNEL_CONTEXT) return runtime->clGetProgramInfo(self->part->whole, CL_PROGRAM_CONTEXT, room, out, length_out);
    return runtime->clGetKernelInfo(real(kernel), name, room, out, length_out);
}

static cl_int retain_kernel(cl_kernel kernel) { return as_stand_in(kernel) ? CL_SUCCESS : runtime->clRetainKernel(kernel); }
static cl_int release_kernel(cl_kernel kernel) { return as_stand_in(kernel) ? CL_SUCCESS : runtime->clReleaseKernel(kernel); }
static cl_int set_pointer(cl_kernel kernel, cl_uint place, const void *value) { return runtime_set_pointer(real(kernel), place, value); }

static cl_int set_argument(cl_kernel kernel, cl_uint place, size_t size, const void *value) {
    return runtime->clSetKernelArg(real(kernel), place, size, value);
}

static cl_int set_exec_info(cl_kernel kernel, cl_kernel_exec_info name, size_t size, const void *value) {
    return runtime->clSetKernelExecInfo(real(kernel), name, size, value);
}

static cl_int get_group_info(cl_kernel kernel, cl_device_id device, cl_kernel_work_group_info name, size_t room, void *out, size_t *length_out) {
    return runtime->clGetKernelWorkGroupInfo(real(kernel), device, name, room, out, length_out);
}

static cl_int enqueue(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t *offset, const size_t *global,
                      const size_t *local, cl_uint count, const cl_event *before, cl_event *event) {
    return runtime->clEnqueueNDRangeKernel(queue, real(kernel), rank, offset, global, local, count, before, event);
}

static void *get_extension(cl_platform_id platform, const char *name) {
    void *function = runtime->clGetExtensionFunctionAddressForPlatform(platform, name);
    if (!function || strcmp(name, "clSetKernelArgMemPointerINTEL")) return function;
    runtime_set_pointer = function;
    return set_pointer;
}

cl_int clGetLayerInfo(cl_layer_info name, size_t room, void *out, size_t *length_out) {
    const cl_layer_api_version version = CL_LAYER_API_VERSION_100;
    return name == CL_LAYER_API_VERSION ? answer(&version, sizeof version, room, out, length_out) : CL_INVALID_VALUE;
}

cl_int clInitLayer(cl_uint count, const cl_icd_dispatch *target, cl_uint *count_out, const cl_icd_dispatch **layer_out) {
    const cl_uint known = sizeof layer / sizeof(void *);
    runtime = target;
    layer.clBuildProgram = build_program;
    layer.clCreateKernelsInProgram = create_kernels;
    layer.clCreateKernel = create_kernel;
    layer.clCloneKernel = clone_kernel;
    layer.clGetKernelInfo = get_kernel_info;
    layer.clRetainKernel = retain_kernel;
    layer.clReleaseKernel = release_kernel;
    layer.clSetKernelArg = set_argument;
    layer.clSetKernelExecInfo = set_exec_info;
    layer.clGetKernelWorkGroupInfo = get_group_info;
    layer.clEnqueueNDRangeKernel = enqueue;
    layer.clGetExtensionFunctionAddressForPlatform = get_extension;
    *count_out = count < known ? count : known;
    *layer_out = &layer;
    return CL_SUCCESS;
}
