/* modprobe: asks the daemon to load a module. It runs in a chroot that has no libc, and not every
 * machine can link one statically, so it makes its own system calls. */
#include "wire.h"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

enum { LOADED = 0, NOT_PERMITTED = 4 };

#if defined(__x86_64__)
__asm__(".text\n.globl _start\n_start: mov %rsp, %rdi\ncall start");

static long kernel(long number, long a, long b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}
#elif defined(__aarch64__)
__asm__(".text\n.globl _start\n_start: mov x0, sp\nbl start");

static long kernel(long number, long a, long b, long c) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
}
#endif

static void complain(const char *text) {
    long length = 0;
    while (text[length]) length++;
    kernel(SYS_write, 2, (long)text, length);
}

static void fail(const char *module, const char *reason) {
    complain("modprobe: ");
    complain(module);
    complain(reason);
    kernel(SYS_exit, 1, 0, 0);
}

static void load(const char *module) {
    static struct sockaddr_un address = {AF_UNIX, STATE_DIRECTORY "/" SOCKET_NAME};
    static struct request request = {.call = "modprobe "};
    static struct step answer;
    char *next = request.call + sizeof "modprobe", *last = request.call + sizeof request.call - 1;
    for (const char *letter = module; *letter && next < last;) *next++ = *letter++;

    long connection = kernel(SYS_socket, AF_UNIX, SOCK_SEQPACKET, 0);
    if (kernel(SYS_connect, connection, (long)&address, sizeof address) < 0 ||
        kernel(SYS_write, connection, (long)&request, sizeof request) < 0 ||
        kernel(SYS_read, connection, (long)&answer, sizeof answer) <= 0)
        fail(module, ": no simulated node answers below this root\n");
    if (answer.operand == NOT_PERMITTED) fail(module, ": Operation not permitted\n");
    if (answer.operand != LOADED) fail(module, ": Module not found\n");
}

/* The stack holds argc, then argv. As in the real program, the first word that is no option counts. */
__attribute__((used)) static void start(char **stack) {
    char **word = stack + 2;
    while (*word && **word == '-') word++;
    if (!*word) fail("", "missing the name of a module\n");
    load(*word);
    kernel(SYS_exit, 0, 0, 0);
}
