package hier

import (
	"fmt"
	"reflect"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// AsNumbers views a slice of structs as the numbers that they are made of. It copies nothing,
// so a call on the result sums the structs field by field, as fast as any slice of N.
//
// Every field of S must be an N, or an array or a struct of them. S may be an array too.
// For structs that mix types, use [AllreduceFunc].
func AsNumbers[N Number, S any](structs []S) ([]N, error) {
	if err := checkMadeOf(reflect.TypeFor[S](), reflect.TypeFor[N]()); err != nil {
		return nil, front.Error(fault.BadArgument("AsNumbers", err))
	}
	return raw.As[N](raw.Bytes(structs)), nil
}

// AsStructs is the reverse of [AsNumbers]. It puts structs in memory from [Alloc] or [Share].
func AsStructs[S any, N Number](numbers []N) ([]S, error) {
	err := checkMadeOf(reflect.TypeFor[S](), reflect.TypeFor[N]())
	if each := raw.SizeOf[S]() / raw.SizeOf[N](); err == nil && len(numbers)%each != 0 {
		err = fmt.Errorf("the slice has %d elements: give it a multiple of %d, the numbers in one %v", len(numbers), each, reflect.TypeFor[S]())
	}
	if err != nil {
		return nil, front.Error(fault.BadArgument("AsStructs", err))
	}
	return raw.As[S](raw.Bytes(numbers)), nil
}

func checkMadeOf(whole, number reflect.Type) error {
	if whole.Kind() == reflect.Pointer {
		return fmt.Errorf("%v is a pointer: use a slice of the structs themselves", whole)
	}
	count, err := countNumbers(whole, number, whole.String())
	if err == nil && (count == 0 || count*number.Size() != whole.Size()) {
		err = fmt.Errorf("%v is empty or has padding: give it a field of %v, and do not end it with a field of no size", whole, number)
	}
	return err
}

// countNumbers counts the numbers in the type t, which an error calls path.
func countNumbers(t, number reflect.Type, path string) (count uintptr, err error) {
	// As in Number, a type defined on uint8 or uint16 may be another library's small float.
	mayBeRenamed := number.Kind() != reflect.Struct && number.Kind() != reflect.Uint8 && number.Kind() != reflect.Uint16
	switch {
	case t == number || mayBeRenamed && t.Kind() == number.Kind() || number.Kind() == reflect.Struct && t.ConvertibleTo(number):
		return 1, nil
	case t.Kind() == reflect.Array:
		count, err = countNumbers(t.Elem(), number, path+"[0]")
		return count * uintptr(t.Len()), err
	case t.Kind() != reflect.Struct || t.ConvertibleTo(reflect.TypeFor[Float16]()) || t.ConvertibleTo(reflect.TypeFor[BFloat16]()):
		return 0, fmt.Errorf("%s has type %v, not %v: give all fields one number type, or use AllreduceFunc", path, t, number)
	}
	for i := 0; i < t.NumField() && err == nil; i++ {
		var inField uintptr
		inField, err = countNumbers(t.Field(i).Type, number, path+"."+t.Field(i).Name)
		count += inField
	}
	return count, err
}
