<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS sends through a 512 KB shared-memory segment by default. One image overflows it,
     which also drops the small messages sent with it. Network transports are unchanged. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_pictures</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_pictures" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_pictures</transport_id>
      </userTransports>
    </rtps>
  </participant>
  <!-- The rest applies only with RMW_FASTRTPS_USE_QOS_FROM_XML=1. It equals the middleware's own
       settings, except that a publisher frees each message's buffer instead of keeping it. -->
  <data_writer profile_name="large_pictures_writer" is_default_profile="true">
    <qos>
      <data_sharing>
        <kind>OFF</kind>
      </data_sharing>
    </qos>
    <historyMemoryPolicy>DYNAMIC</historyMemoryPolicy>
  </data_writer>
  <data_reader profile_name="large_pictures_reader" is_default_profile="true">
    <qos>
      <data_sharing>
        <kind>OFF</kind>
      </data_sharing>
    </qos>
    <historyMemoryPolicy>PREALLOCATED_WITH_REALLOC</historyMemoryPolicy>
  </data_reader>
</profiles>
