package textfile

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestAWriterThatNeverEndsMeetsTheLimit(t *testing.T) {
	defer goleak.VerifyNone(t)
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	defer writer.Close()
	if _, err := read(fmt.Sprint("/dev/fd/", reader.Fd()), 100, 50*time.Millisecond); !strings.Contains(fmt.Sprint(err), "still blocks after the limit of 50ms") {
		t.Error(err)
	}
}
