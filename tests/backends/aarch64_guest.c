// Maps the memory that the test shares (descriptor MEMORY), then calls whatever it is told to.
// It needs no C library, so clang and lld alone can build it.

enum { READ = 63, WRITE = 64, EXIT = 93, SCHED_YIELD = 124, MMAP = 222 };
enum { READ_WRITE_EXECUTE = 7, SHARED_AND_FIXED = 0x11 };

static long system_call(long number, long a, long b, long c, long d, long e) {
    register long x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = 0;
    register long x8 __asm__("x8") = number;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8)
                     : "memory");
    return x0;
}

static int yield(void) { return system_call(SCHED_YIELD, 0, 0, 0, 0, 0); }

// Every reply is the address of `yield`, which the scheduler needs.
void _start(void) {
    long reply = (long)yield;
    struct {
        void (*function)(long, long, long);
        long a, b, c;
    } call;
    if (system_call(MMAP, BASE, SIZE, READ_WRITE_EXECUTE, SHARED_AND_FIXED, MEMORY) == BASE) {
        while (system_call(WRITE, 1, (long)&reply, sizeof reply, 0, 0) == sizeof reply &&
               system_call(READ, 0, (long)&call, sizeof call, 0, 0) == sizeof call) {
            call.function(call.a, call.b, call.c);
        }
    }
    system_call(EXIT, 0, 0, 0, 0, 0);
}
