/* nvidia-smi. It opens the driver's libraries by SONAME alone, as a workload does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BAD_USAGE = 2, NOT_FOUND = 6, IN_USE = 19, LIBRARY_NOT_FOUND = 12, FAILED = 255 };

static void *load(const char *soname) {
    void *library = dlopen(soname, RTLD_NOW);
    if (library && dlsym(library, "gpuSimDriverVersion")) return library;
    fprintf(stderr, "nvidia-smi: %s\n", library ? "this is not the simulator's driver" : dlerror());
    exit(LIBRARY_NOT_FOUND);
}

static void describe(const char *soname) {
    const char *version = dlsym(load(soname), "gpuSimDriverVersion");
    Dl_info file;
    dladdr(version, &file);
    printf("%s %s %s\n", soname, version, file.dli_fname);
}

static int list_gpus(void) {
    void *nvml = load("libnvidia-ml.so.1"), *gpu;
    const char *(*explain)(int) = dlsym(nvml, "nvmlErrorString");
    int (*init)(void) = dlsym(nvml, "nvmlInit_v2");
    int (*get_count)(unsigned *) = dlsym(nvml, "nvmlDeviceGetCount_v2");
    int (*get_handle)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*get_name)(void *, char *, unsigned) = dlsym(nvml, "nvmlDeviceGetName");
    int (*get_uuid)(void *, char *, unsigned) = dlsym(nvml, "nvmlDeviceGetUUID");

    unsigned count;
    int code, worst = 0;
    if ((code = init()) || (code = get_count(&count))) {
        fprintf(stderr, "Failed to initialize NVML: %s\n", explain(code));
        return code < FAILED ? code : FAILED;
    }
    for (unsigned index = 0; index < count; index++) {
        char name[96], uuid[96];
        if ((code = get_handle(index, &gpu)) || (code = get_name(gpu, name, sizeof name)) ||
            (code = get_uuid(gpu, uuid, sizeof uuid))) {
            fprintf(stderr, "GPU %u: %s\n", index, explain(code));
            worst = code < FAILED ? code : FAILED;
        } else {
            printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
        }
    }
    return worst;
}

static int find_gpu(void *nvml, const char *id, void **gpu) {
    int (*by_index)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*by_uuid)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    int (*by_bus_id)(const char *, void **) = dlsym(nvml, "nvmlDeviceGetHandleByPciBusId_v2");
    if (strspn(id, "0123456789") == strlen(id)) return strlen(id) > 2 ? NOT_FOUND : by_index(atoi(id), gpu);
    return (strchr(id, ':') ? by_bus_id : by_uuid)(id, gpu);
}

static int reset_gpus(char *ids) {
    void *nvml = load("libnvidia-ml.so.1"), *gpu;
    const char *(*explain)(int) = dlsym(nvml, "nvmlErrorString");
    int (*init)(void) = dlsym(nvml, "nvmlInit_v2");
    int (*reset)(void *) = dlsym(nvml, "gpuSimResetGpu");

    int code, worst = 0;
    if ((code = init())) {
        fprintf(stderr, "Failed to initialize NVML: %s\n", explain(code));
        return code < FAILED ? code : FAILED;
    }
    for (char *id; (id = strsep(&ids, ","));) {
        if ((code = *id ? find_gpu(nvml, id, &gpu) : BAD_USAGE) || (code = reset(gpu))) {
            printf("GPU %s could not be reset: %s\n", id, code == IN_USE ? "In use by another client" : explain(code));
            worst = code < FAILED && code != IN_USE ? code : FAILED;
        } else {
            printf("GPU %s was successfully reset.\n", id);
        }
    }
    return worst;
}

static int is(const char *word, const char *option, const char *long_option) {
    return strcmp(word, option) == 0 || strcmp(word, long_option) == 0;
}

int main(int argc, char **argv) {
    if (argc == 1 || (argc == 2 && strcmp(argv[1], "-L") == 0)) return list_gpus();
    if (argc == 2 && strcmp(argv[1], "--version") == 0) {
        describe("libnvidia-ml.so.1");
        describe("libcuda.so.1");
        return 0;
    }
    if (argc == 4 && is(argv[1], "-r", "--gpu-reset") && is(argv[2], "-i", "--id")) return reset_gpus(argv[3]);
    if (argc == 4 && is(argv[3], "-r", "--gpu-reset") && is(argv[1], "-i", "--id")) return reset_gpus(argv[2]);
    fputs("usage: nvidia-smi [-L | --version | -r -i GPU,...]    (simulated)\n", stderr);
    return BAD_USAGE;
}
