// dlsym itself. RTLD_NEXT and RTLD_DEFAULT depend on the return address, so a lookup that is not
// ours must reach the next dlsym by a jump, which no C++ compiler promises.
//
//   Verdict verdict = poolshim_filter_dlsym(handle, symbol, return address);
//   if (verdict.next) jump to verdict.next(handle, symbol);
//   return verdict.answer;

        .text
        .globl  dlsym
        .type   dlsym, %function
        .hidden poolshim_filter_dlsym
        .p2align 4

#if defined(__x86_64__)

#include <cet.h>

dlsym:
        .cfi_startproc
        _CET_ENDBR
        movq    (%rsp), %rdx
        subq    $24, %rsp
        .cfi_adjust_cfa_offset 24
        movq    %rdi, (%rsp)
        movq    %rsi, 8(%rsp)
        call    poolshim_filter_dlsym
        movq    (%rsp), %rdi
        movq    8(%rsp), %rsi
        addq    $24, %rsp
        .cfi_adjust_cfa_offset -24
        testq   %rax, %rax
        jz      1f
        jmp     *%rax
1:      movq    %rdx, %rax
        ret
        .cfi_endproc
        .size   dlsym, . - dlsym

#elif defined(__aarch64__)

dlsym:
        .cfi_startproc
        hint    #34                     // bti c
        mov     x2, x30
        hint    #25                     // paciasp
        .cfi_negate_ra_state
        stp     x29, x30, [sp, #-32]!
        .cfi_def_cfa_offset 32
        .cfi_offset x29, -32
        .cfi_offset x30, -24
        mov     x29, sp
        stp     x0, x1, [sp, #16]
        bl      poolshim_filter_dlsym
        mov     x16, x0                 // `bti c` accepts a jump only through x16 or x17.
        mov     x17, x1
        ldp     x0, x1, [sp, #16]
        ldp     x29, x30, [sp], #32
        .cfi_restore x29
        .cfi_restore x30
        .cfi_def_cfa_offset 0
        hint    #29                     // autiasp
        .cfi_negate_ra_state
        cbz     x16, 1f
        br      x16
1:      mov     x0, x17
        ret
        .cfi_endproc
        .size   dlsym, . - dlsym

// One object without this note would turn branch protection off for the whole library.
        .section .note.gnu.property, "a"
        .p2align 3
        .word   4, 16, 5                // Name size, descriptor size, NT_GNU_PROPERTY_TYPE_0
        .asciz  "GNU"
        .word   0xc0000000, 4, 3, 0     // GNU_PROPERTY_AARCH64_FEATURE_1_AND: BTI and PAC

#else
#error "poolshim supports x86-64 and aarch64"
#endif

        .section .note.GNU-stack, "", %progbits
