from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PodQuestion(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PodList(_message.Message):
    __slots__ = ("pods",)
    class Pod(_message.Message):
        __slots__ = ("name", "namespace", "containers")
        NAME_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        CONTAINERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        namespace: str
        containers: _containers.RepeatedCompositeFieldContainer[PodList.Container]
        def __init__(self, name: _Optional[str] = ..., namespace: _Optional[str] = ..., containers: _Optional[_Iterable[_Union[PodList.Container, _Mapping]]] = ...) -> None: ...
    class Container(_message.Message):
        __slots__ = ("name", "devices")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        name: str
        devices: _containers.RepeatedCompositeFieldContainer[PodList.Devices]
        def __init__(self, name: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[PodList.Devices, _Mapping]]] = ...) -> None: ...
    class Devices(_message.Message):
        __slots__ = ("resource", "ids")
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        resource: str
        ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, resource: _Optional[str] = ..., ids: _Optional[_Iterable[str]] = ...) -> None: ...
    PODS_FIELD_NUMBER: _ClassVar[int]
    pods: _containers.RepeatedCompositeFieldContainer[PodList.Pod]
    def __init__(self, pods: _Optional[_Iterable[_Union[PodList.Pod, _Mapping]]] = ...) -> None: ...
