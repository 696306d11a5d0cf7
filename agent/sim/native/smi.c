/* nvidia-smi. It opens the driver's libraries by SONAME alone, as a workload does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BAD_USAGE = 2, LIBRARY_NOT_FOUND = 12, FAILED = 255 };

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

int main(int argc, char **argv) {
    if (argc == 1 || (argc == 2 && strcmp(argv[1], "-L") == 0)) return list_gpus();
    if (argc == 2 && strcmp(argv[1], "--version") == 0) {
        describe("libnvidia-ml.so.1");
        describe("libcuda.so.1");
        return 0;
    }
    fputs("usage: nvidia-smi [-L | --version]    (simulated)\n", stderr);
    return BAD_USAGE;
}
