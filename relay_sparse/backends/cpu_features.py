"""Which of LLVM's features for a target are extensions that the CPU must have.

LLVM lists them together with its tuning flags. Only what is known to be harmless is taken out, so
that a feature that is new to us is checked for, not waved through.
"""

import fnmatch
import functools

from tvm.target import Target, codegen

_HARMLESS = {
    "x86_64": (
        # Every x86-64 has these.
        "64bit 64bit-mode cmov cx8 fxsr mmx nopl sahf sse sse2 x87 "
        # Tuning.
        "allow-light-256-bit branch-hint branchfusion ermsb false-deps-* fast-* faster-* fsrm "
        "idiv* inline-asm-use-gpr32 lea-* macrofusion no-bypass-delay* pad-short-functions "
        "prefer-* sbb-dep-breaking slow-* tuning-* use-* vzeroupper "
        # System, atomic and cryptographic instructions, which only an explicit request produces.
        "adx aes avx512vp2intersect cldemote clflushopt clwb clzero cmpccxadd crc32 cx16 enqcmd "
        "fsgsbase hreset invpcid kl lwp movdir64b movdiri mwaitx pclmul pconfig pku prefetchi "
        "prfchw ptwrite rdpid rdpru rdrnd rdseed rtm serialize sgx sha sha512 shstk sm3 sm4 "
        "tsxldtrk uintr usermsr vaes vpclmulqdq waitpkg wbnoinvd widekl xsave*"
    ),
    "aarch64": (
        # The baseline, and versions of the architecture, whose extensions are listed singly.
        "fp-armv8 v8a v8r v9a v[89].[0-9]a "
        # Tuning, and the names of cores.
        "addr-lsl-* aggressive-* alternate-* alu-lsl-fast arith-* avoid-* balance-fp-ops "
        "cmp-bcc-fusion disable-* enable-select-opt force-32bit-jump-tables fuse-* "
        "*-aligned-only max-interleave-* no-* predictable-* reserve-* slow-* store-pair-suppress "
        "strict-align use-* zcm-* zcz-* a[0-9]* ampere* apple-* c1-* carmel cortex-* exynos* "
        "falkor fujitsu-* kryo neoverse* olympus oryon-* saphira thunderx* tsv110 "
        # System, atomic and cryptographic instructions, which only an explicit request produces.
        "CONTEXTIDREL2 aes altnzcv am amvs brbe bti ccdp ccidx ccpp chk clrbhb crc dit ecv el2vmsa "
        "el3 ete fgt flagm fpac hcx jsconv lor ls64 lse2 mec mpam mte nmi nv pan pan-rwv pauth "
        "perfmon predres rand ras rcpc* rme sb sel2 sha2 sm4 spe spe-eef specres* ssbs sve-aes "
        "sve-sm4 tlb-rmi tracev8.4 trbe uaops vh wfxt xs"
    ),
}


def required_features(target: Target, architecture: str) -> frozenset[str]:
    """Empty for an architecture whose features we cannot tell apart."""
    if architecture not in _HARMLESS:
        return frozenset()
    features = map(str, codegen.llvm_get_cpu_features(target))
    return frozenset(name for name in features if not _is_harmless(name, architecture))


@functools.cache
def _is_harmless(feature: str, architecture: str) -> bool:
    names = _HARMLESS[architecture].split()
    patterns = (name for name in names if "*" in name or "[" in name)
    return feature in names or any(fnmatch.fnmatchcase(feature, each) for each in patterns)
