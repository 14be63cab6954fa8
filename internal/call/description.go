package call

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A Description is all that a call's plan depends on, apart from the ranks and the settings.
type Description struct {
	Signature
	// Counts has each rank's count, for a kind that SharesCounts. If it is nil, each has Count.
	Counts []int
	// Alloc says that the buffers come from Alloc.
	Alloc bool
}

var separator = regexp.MustCompile(`\s*,\s*|\s+`)

// ParseCounts reads a list such as "3,0,7" into Counts, and its largest into Count. An empty text changes nothing.
func (d *Description) ParseCounts(text string, size int) error {
	text = strings.Trim(strings.TrimSpace(text), `[]"' `)
	items := separator.Split(text, -1)
	switch {
	case text == "":
		return nil
	case !d.Kind.SharesCounts():
		return fmt.Errorf("only allgatherv and reducescatterv take a list of counts: give %v one count", d.Kind)
	case len(items) != size:
		return fmt.Errorf("there are %d counts: give one for each of the %d ranks", len(items), size)
	}
	for rank, item := range items {
		count, err := strconv.Atoi(item)
		if err != nil {
			return fmt.Errorf("the count for rank %d is %.32q: write a whole number of elements, in digits", rank, item)
		}
		if err := CheckCount(count, d.Type, size); err != nil {
			return err
		}
		d.Counts = append(d.Counts, count)
	}
	d.Count = int64(slices.Max(d.Counts))
	return nil
}

// FormatCounts is the reverse of ParseCounts.
func (d *Description) FormatCounts() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(d.Counts), "[]"), " ", ",")
}

// Bytes is the size of the longer of the call's two buffers, on size ranks.
func (d *Description) Bytes(size int) (bytes int) {
	if d.Counts == nil {
		return d.Signature.Bytes(size)
	}
	for _, count := range d.Counts {
		bytes += count * d.Type.Size()
	}
	return bytes
}
