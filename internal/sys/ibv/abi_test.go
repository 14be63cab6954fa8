//go:build system

package ibv

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var (
	constant    = regexp.MustCompile(`^\t(HC_\w+) = `)
	structStart = regexp.MustCompile(`^struct hc_(\w+) \{( // prefix)?$`)
	field       = regexp.MustCompile(`^\t[\w ]+? \**(\w+)(?:\[\d+\])?;(?: // is (.+))?$`)
	method      = regexp.MustCompile(`^\tint \(\*(\w+)\)(\(.*\)); // is (\S+)$`)
	symbol      = regexp.MustCompile(`^\tX\((\w+), "([\d.]+)", ([^,]+), (.*)\)( \\)?$`)
	nothing     = regexp.MustCompile(`^(//.*|#.*|enum \{|\};|(struct|union) hc_\w+;|)$`)
	// The exported ibv_query_port is declared with an older name for its struct.
	realNames = strings.NewReplacer("hc_port_attr *", "_compat_ibv_port_attr *", "hc_", "ibv_", "HC_", "IBV_")
)

// assertions turns each line of abi.h into C that compiles only if the line is right.
func assertions(t *testing.T, header string) string {
	var c strings.Builder
	assert := func(format string, args ...any) {
		claim := fmt.Sprintf(format, args...)
		fmt.Fprintf(&c, "_Static_assert(%s, %q);\n", claim, claim)
	}
	var ours, theirs string
	sameField := func(name, realName string) {
		assert("offsetof(%s, %s) == offsetof(%s, %s)", ours, name, theirs, realName)
		assert("sizeof(((%s *)0)->%s) == sizeof(((%s *)0)->%s)", ours, name, theirs, realName)
	}
	for line := range strings.SplitSeq(header, "\n") {
		if m := constant.FindStringSubmatch(line); m != nil {
			assert("(int)%s == (int)%s", m[1], realNames.Replace(m[1]))
		} else if m := structStart.FindStringSubmatch(line); m != nil {
			ours, theirs = "struct hc_"+m[1], "struct ibv_"+m[1]
			if m[1] == "port_attr" { // it grows from release to release
				assert("sizeof(%s) >= sizeof(%s)", ours, theirs)
			} else if m[2] == "" {
				assert("sizeof(%s) == sizeof(%s) && _Alignof(%[1]s) == _Alignof(%[2]s)", ours, theirs)
			}
		} else if m := method.FindStringSubmatch(line); m != nil {
			sameField(m[1], m[3])
			assert("__builtin_types_compatible_p(__typeof__(((%s *)0)->%s), int (*)%s)", theirs, m[3], realNames.Replace(m[2]))
		} else if m := field.FindStringSubmatch(line); m != nil {
			if m[2] != "" {
				for realName := range strings.SplitSeq(m[2], ", ") {
					sameField(m[1], realName)
				}
			} else if m[1][0] != '_' {
				sameField(m[1], m[1])
			}
		} else if m := symbol.FindStringSubmatch(line); m != nil {
			assert("__builtin_types_compatible_p(__typeof__(ibv_%s), %s)", m[1], realNames.Replace(m[3]+"("+m[4]+")"))
			// The linker then refuses a version that the library lacks.
			fmt.Fprintf(&c, "extern char v_%s; void *use_%[1]s = &v_%[1]s; __asm__(\".symver v_%[1]s, ibv_%[1]s@IBVERBS_%s\");\n", m[1], m[2])
		} else if !nothing.MatchString(line) {
			t.Fatalf("this line of abi.h would go unchecked: %q", line)
		}
	}
	return c.String()
}

func compile(t *testing.T, header string) (output []byte, err error) {
	cc := exec.Command("cc", "-xc", "-", "-o", t.TempDir()+"/check", "-libverbs")
	cc.Stdin = strings.NewReader("#include <infiniband/verbs.h>\n" + header + assertions(t, header) + "int main(void) { return 0; }\n")
	return cc.CombinedOutput()
}

func readHeader(t *testing.T) string {
	testkit.NeedProgram(t, "cc", "gcc")
	_, err := os.Stat("/usr/include/infiniband/verbs.h")
	testkit.Need(t, err == nil, "Debian's libibverbs-dev")
	return testkit.ReadFile(t, "abi.h")
}

func TestDeclarationsMatchTheHeaders(t *testing.T) {
	if output, err := compile(t, readHeader(t)); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestAWrongDeclarationIsCaught(t *testing.T) {
	header := readHeader(t)
	for right, wrong := range map[string]string{
		"HC_QPS_ERR = 6":          "HC_QPS_ERR = 5",
		"_more_set_up[12]":        "_more_set_up[11]",
		"_other_operations[9]":    "_other_operations[8]",
		"uint16_t dlid":           "uint8_t dlid",
		`destroy_cq, "1.1"`:       `destroy_cq, "1.2"`,
		"void *, size_t, int) \\": "void *, int, int) \\",
	} {
		if _, err := compile(t, strings.Replace(header, right, wrong, 1)); err == nil {
			t.Errorf("%q in place of %q passes", wrong, right)
		}
	}
}
